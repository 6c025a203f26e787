"""One AdamW step over lists of contiguous tensors of one dtype, in one pass over memory."""

import torch
from torch import Tensor


def adamw_step_(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_factor: float = 1.0,
    max_exp_avg_sqs: list[Tensor] | None = None,
    maximize: bool = False,
) -> None:
    """`step` counts from 1. The gradients are first multiplied, in place, by `grad_factor`.

    With `max_exp_avg_sqs` the step is AMSGrad's.
    """
    divisor = None
    if grad_factor != 1 and params[0].device.type == "npu":  # its kernel silently ignores grad_scale
        torch._foreach_mul_(grads, grad_factor)
    elif grad_factor != 1:
        divisor = torch.full((), 1 / grad_factor, dtype=torch.float32, device=params[0].device)
    steps = [torch.full((), step, dtype=torch.float32, device=params[0].device)] * len(params)
    torch._fused_adamw_(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs or [],
        steps,
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=bool(max_exp_avg_sqs),
        maximize=maximize,
        grad_scale=divisor,
    )
