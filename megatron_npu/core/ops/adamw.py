"""One AdamW step over lists of contiguous tensors of one dtype, in one pass over memory."""

import torch
from torch import Tensor

from megatron_npu.core.ops import npu


def plain_adamw_step_(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None = None,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    exp_avg.mul_(betas[0]).add_(grad, alpha=1 - betas[0])
    square = exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    if max_exp_avg_sq is not None:
        square = max_exp_avg_sq.clamp_(min=square)
    spread = (square / (1 - betas[1] ** step)).sqrt_().add_(eps)
    param.mul_(1 - lr * weight_decay).addcdiv_(exp_avg, spread, value=-lr / (1 - betas[0] ** step))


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
    if npu.on_npu(params[0]):
        if grad_factor != 1:  # its kernel silently ignores grad_scale
            torch._foreach_mul_(grads, grad_factor)
        if not npu.within_limits("AdamW", npu.same_float(*params, *grads, *exp_avgs, *exp_avg_sqs)):
            lists = exp_avgs, exp_avg_sqs, *([max_exp_avg_sqs] if max_exp_avg_sqs else [])
            for param, grad, *state in zip(params, grads, *lists, strict=True):
                grad = -grad if maximize else grad
                plain_adamw_step_(
                    param, grad, *state, step=step, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
                )
            return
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
