"""Wraps a function of tensors so that it saves only its inputs, and is recomputed in backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import device

Function = Callable[..., tuple[Tensor, ...]]


def _in_own_dtypes() -> torch.autocast:
    return torch.autocast(device.device_type(), enabled=False)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        with _in_own_dtypes():
            return function(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad(), _in_own_dtypes():
            return None, *torch.autograd.grad(ctx.function(*inputs), inputs, grads)


def recomputed(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`function` must draw no random numbers, and must get its weights through `inputs`. It runs without autocast."""
    return _Recomputed.apply(function, *inputs)
