"""One step of SGD with momentum over lists of tensors."""

import torch
from torch import Tensor


def sgd_step_(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
    grad_factor: float = 1.0,
) -> None:
    """The velocities start at zero, and the gradients are scaled by `grad_factor`."""
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, grads, alpha=grad_factor)
    if weight_decay:
        torch._foreach_add_(velocities, params, alpha=weight_decay)
    torch._foreach_add_(params, velocities, alpha=-lr)
