"""RMS normalisation over the last axis, with fp32 statistics."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.numerics import at_least_fp32


class _Norm(torch.autograd.Function):
    """Keeps the input and one number per row, where autograd would keep three copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, averaged: Callable[[Tensor], Tensor]) -> Tensor:
        wide, ctx.averaged = at_least_fp32(x), averaged
        mean_square = averaged(torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]))
        inverse_rms = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (wide * inverse_rms).mul_(weight.to(wide.dtype)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        wide = at_least_fp32(x)
        gain, width = weight.to(wide.dtype), x.shape[-1]
        buffer = torch.mul(grad, wide, out=wide.new_empty(x.shape))
        products = buffer.view(-1, width)
        grad_weight = (inverse_rms.reshape(-1) @ products).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_x = ctx.averaged(products @ gain).view(inverse_rms.shape) * inverse_rms.square()
        grad_x = torch.mul(grad, gain, out=buffer).addcmul_(wide, along_x, value=-1 / width).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_weight, None, None


def split_rms_norm(x: Tensor, weight: Tensor, eps: float, averaged: Callable[[Tensor], Tensor]) -> Tensor:
    """RMSNorm with the last axis sharded equally over ranks. `averaged` gives a tensor's mean over those ranks."""
    return _Norm.apply(x, weight, eps, averaged)


def torch_fuses(x: Tensor, weight: Tensor) -> bool:
    """Whether torch has a fused RMSNorm for these. Older versions have none, and none takes unequal dtypes."""
    return x.is_cuda and x.dtype == weight.dtype and hasattr(torch.ops.aten, "_fused_rms_norm_backward")


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = at_least_fp32(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


class RMSNorm:
    name = "torch"

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch_fuses(x, weight):
            return F.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
        return _Norm.apply(x, weight, eps, Tensor.contiguous)

    def of_sum(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        total = residual + x
        return self(total, weight, eps), total


class PlainRMSNorm(RMSNorm):
    name = "plain"

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return plain_rms_norm(x, weight, eps)
