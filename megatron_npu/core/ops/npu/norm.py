"""`npu_rms_norm`, which has autograd, and `npu_add_rms_norm`, for which we call the same backward kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.norm import RMSNorm
from megatron_npu.core.ops.npu import on_npu, same_float


def _takes(x: Tensor, weight: Tensor) -> bool:
    if not on_npu(x) or x.numel() == 0:
        return False
    limits = {
        **same_float(x),
        "a weight of the input's dtype or fp32": weight.dtype in (x.dtype, torch.float32),
        "an input of 2 to 8 axes": 2 <= x.dim() <= 8,
    }
    return within_limits("RMSNorm", limits)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, inverse_rms, total = torch.ops.npu.npu_add_rms_norm(x.contiguous(), residual.contiguous(), weight, eps)
        ctx.save_for_backward(total, weight, inverse_rms)
        return normed, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight, inverse_rms = ctx.saved_tensors
        grad, grad_weight = torch.ops.npu.npu_rms_norm_backward(grad_normed.contiguous(), total, weight, inverse_rms)
        grad += grad_total
        return grad, grad, grad_weight.to(weight.dtype), None


class AscendRMSNorm(RMSNorm):
    name = "npu_rms_norm, npu_add_rms_norm"

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not _takes(x, weight):
            return super().__call__(x, weight, eps)
        return torch.ops.npu.npu_rms_norm(x.contiguous(), weight, epsilon=eps)[0]

    def of_sum(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if x.dtype == residual.dtype == weight.dtype and x.shape == residual.shape and _takes(x, weight):
            return _AddAndNorm.apply(x, residual, weight, eps)
        return super().of_sum(x, residual, weight, eps)
