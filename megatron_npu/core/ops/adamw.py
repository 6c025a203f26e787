"""One AdamW step over lists of contiguous tensors, in one pass over memory, and the weights' moving average."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class AdamWStep:
    number: int  # counts from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_factor: float = 1.0  # scales the gradients, possibly in place
    maximize: bool = False


@dataclasses.dataclass(frozen=True)
class AdamWState:
    """Lists of equal length. All but the gradients and the copies have one dtype."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor] = dataclasses.field(default_factory=list)  # if given, the step is AMSGrad
    copies: Sequence[Tensor | None] = ()  # the 16-bit weights, which get the new `params`


def write_copies_(copies: Sequence[Tensor | None], params: Sequence[Tensor]) -> None:
    for copy, param in zip(copies, params, strict=False):
        if copy is not None:
            copy.copy_(param)


def ema_step_(averages: list[Tensor], params: list[Tensor], decay: float, updates: int | None) -> None:
    """With `updates`, counted from 1, the decay starts at 2/11 so that the initial weights are soon forgotten."""
    if updates is not None:
        decay = min(decay, (1 + updates) / (10 + updates))
    torch._foreach_lerp_(averages, params, 1 - decay)


class AdamW:
    name = "torch's fused"

    def step_(self, state: AdamWState, step: AdamWStep) -> None:
        grads = [grad.to(param.dtype) for grad, param in zip(state.grads, state.params, strict=True)]
        self.update_(dataclasses.replace(state, grads=grads), step)
        write_copies_(state.copies, state.params)

    def update_(self, state: AdamWState, step: AdamWStep) -> None:
        """The update alone: the gradients already have the parameters' dtype, and the copies are not written."""
        place, divisor = state.params[0].device, None
        if step.grad_factor != 1:
            divisor = torch.full((), 1 / step.grad_factor, dtype=torch.float32, device=place)
        torch._fused_adamw_(
            state.params,
            state.grads,
            state.exp_avgs,
            state.exp_avg_sqs,
            state.max_exp_avg_sqs,
            [torch.full((), step.number, dtype=torch.float32, device=place)] * len(state.params),
            lr=step.lr,
            beta1=step.betas[0],
            beta2=step.betas[1],
            weight_decay=step.weight_decay,
            eps=step.eps,
            amsgrad=bool(state.max_exp_avg_sqs),
            maximize=step.maximize,
            grad_scale=divisor,
        )


class PlainAdamW(AdamW):
    name = "plain"

    def update_(self, state: AdamWState, step: AdamWStep) -> None:
        beta1, beta2 = step.betas
        for index, param in enumerate(state.params):
            grad = state.grads[index] * (-step.grad_factor if step.maximize else step.grad_factor)
            mean = state.exp_avgs[index].mul_(beta1).add_(grad, alpha=1 - beta1)
            square = state.exp_avg_sqs[index].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            if state.max_exp_avg_sqs:
                square = state.max_exp_avg_sqs[index].clamp_(min=square)
            spread = (square / (1 - beta2**step.number)).sqrt_().add_(step.eps)
            param.mul_(1 - step.lr * step.weight_decay)
            param.addcdiv_(mean, spread, value=-step.lr / (1 - beta1**step.number))
