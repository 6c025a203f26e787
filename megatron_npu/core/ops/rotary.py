"""Rotary position embedding: channel i turns with channel i + r/2, among the first r."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.npu import rotary as ascend


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    width = cos.shape[-1]
    low, high = slice(0, width // 2), slice(width // 2, width)
    turned = x.new_empty(x.shape)
    torch.mul(x[..., :width], cos, out=turned[..., :width])
    turned[..., low].addcmul_(x[..., high], sin[..., low], value=-direction)
    turned[..., high].addcmul_(x[..., low], sin[..., high], value=direction)
    turned[..., width:] = x[..., width:]
    return turned


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0, *, npu_kernel: bool = False) -> Tensor:
    """Turn x [s, b, heads, d] by tables [s, 1 or b, 1, r] whose two halves are equal, and scale what is turned."""
    if npu_kernel and ascend.takes(x, cos):
        return ascend.Rotary.apply(x, cos.to(x.dtype), sin.to(x.dtype), scale)
    if scale != 1:
        cos, sin = cos * scale, sin * scale
    return _Rotary.apply(x, cos.to(x.dtype), sin.to(x.dtype))


def plain_rotary(x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
    cos, sin = (cos * scale).to(x.dtype), (sin * scale).to(x.dtype)
    turned, rest = x.tensor_split([cos.shape[-1]], -1)
    low, high = turned.tensor_split(2, -1)
    return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)
