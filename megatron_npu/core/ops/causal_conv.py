"""A short depthwise causal convolution, followed by SiLU.

It is computed as a sum of shifted copies. That needs no transposes, and a mask on each copy separates documents.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.numerics import at_least_fp32


def _earlier_taps(width: int, x: Tensor, restarts: Tensor | None) -> Iterator[tuple[int, Tensor | None]]:
    """Yields each shift from 1, and a mask of the tokens for which that shift reaches into another document."""
    crosses = None if restarts is None else restarts[1:].reshape(len(x) - 1, x.shape[1], *[1] * (x.dim() - 2))
    for back in range(1, min(width, len(x))):
        if crosses is not None and back > 1:
            crosses = crosses[1:] | crosses[:-1]
        yield back, crosses


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.masked_fill(mask, 0)


def _widened(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both in at least fp32, with the weight's taps moved to its first axis."""
    wide = at_least_fp32(x)
    return wide, weight.movedim(-1, 0).to(wide.dtype).contiguous()


def _convolved(x: Tensor, taps: Tensor, restarts: Tensor | None) -> Tensor:
    total = x * taps[-1]
    for back, crosses in _earlier_taps(len(taps), x, restarts):
        total[back:].addcmul_(_masked(x[:-back], crosses), taps[-1 - back])
    return total


class _CausalConv(torch.autograd.Function):
    """Keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, restarts: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, restarts)
        return F.silu(_convolved(*_widened(x, weight), restarts), inplace=True).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, restarts = ctx.saved_tensors
        wide, taps = _widened(x, weight)
        grad = torch.ops.aten.silu_backward(grad.to(wide.dtype), _convolved(wide, taps, restarts))
        grad_x, grad_taps = grad * taps[-1], torch.zeros_like(taps)
        grad_taps[-1] = (grad * wide).sum((0, 1))
        for back, crosses in _earlier_taps(len(taps), x, restarts):
            reaching = _masked(grad[back:], crosses)
            grad_x[:-back].addcmul_(reaching, taps[-1 - back])
            grad_taps[-1 - back] = (reaching * wide[:-back]).sum((0, 1))
        return grad_x.to(x.dtype), grad_taps.movedim(0, -1).to(weight.dtype), None


def causal_conv_silu(x: Tensor, weight: Tensor, restarts: Tensor | None = None) -> Tensor:
    """`x` is [s, b, *channels] and `weight` [*channels, width], whose last tap takes the token itself.

    `restarts` [s, b] is True at the first token of a document, before which the convolution sees zeros.
    """
    return _CausalConv.apply(x, weight, restarts)
