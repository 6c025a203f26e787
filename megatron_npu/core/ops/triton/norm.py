"""RMSNorm, with the residual's sum before it, in one pass over memory each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.norm import RMSNorm, torch_fuses
from megatron_npu.core.ops.triton import blocks, launch, power_of_two, takes

_TILE = 2048  # elements, unless one row is longer
_PARTIAL_SUMS = 512  # of the weight's gradient; a fixed number, so that the bits do not depend on the card


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    inverse_rms: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < count) & (column < WIDTH), row * WIDTH + column
    value = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:  # rounded first, since backward sees the stored sum
        rounded = (value + tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        value = rounded.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(inverse_rms + row, inverse, mask=row < count)
    tl.store(normed + at, value * inverse * gain, mask=inside)


@triton.jit
def _add_rms_norm_backward(
    grad_normed: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    inverse_rms: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    grad_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS).to(tl.int64))[:, None]
        inside, at = (row < count) & (column < WIDTH), row * WIDTH + column
        inverse = tl.load(inverse_rms + row, mask=row < count, other=0.0)
        unit = tl.load(total + at, mask=inside, other=0.0).to(tl.float32) * inverse
        incoming = tl.load(grad_normed + at, mask=inside, other=0.0).to(tl.float32)
        grad_gain += incoming * unit
        incoming *= gain
        grad = (incoming - unit * (tl.sum(incoming * unit, 1) / WIDTH)[:, None]) * inverse
        if grad_total is not None:
            grad += tl.load(grad_total + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(grad_x + at, grad, mask=inside)
    tl.store(partial_sums + tl.program_id(0) * WIDTH + column, tl.sum(grad_gain, 0)[None, :], mask=column < WIDTH)


def _sizes(x: Tensor) -> tuple[tuple[int, int, int, int], int]:
    """The rows and the width, and those of a tile; then the warps."""
    columns = power_of_two(x.shape[-1])
    sizes = x.shape[:-1].numel(), x.shape[-1], max(_TILE // columns, 1), columns
    return sizes, min(max(columns // 512, 4), 16)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
        x, weight, (sizes, warps) = x.contiguous(), weight.contiguous(), _sizes(x)
        residual = None if residual is None else residual.contiguous()
        total, normed = x if residual is None else torch.empty_like(x), torch.empty_like(x)
        inverse_rms = x.new_empty(sizes[0], dtype=torch.float32)
        tensors = x, residual, weight, total, normed, inverse_rms
        launch(_add_rms_norm, (blocks(sizes[0], sizes[2]),), *tensors, float(eps), *sizes, num_warps=warps)
        ctx.save_for_backward(total, weight, inverse_rms)
        return normed if residual is None else (normed, total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (total, weight, inverse_rms), (sizes, warps) = ctx.saved_tensors, _sizes(grad_normed)
        programs = min(blocks(sizes[0], sizes[2]), _PARTIAL_SUMS)
        grad, partial_sums = torch.empty_like(total), inverse_rms.new_empty(programs, sizes[1])
        incoming = grad_normed.contiguous(), None if grad_total is None else grad_total.contiguous()
        tensors = *incoming, total, weight, inverse_rms, grad, partial_sums
        launch(_add_rms_norm_backward, (programs,), *tensors, *sizes, num_warps=warps)
        return grad, None if grad_total is None else grad, partial_sums.sum(0).to(weight.dtype), None


def _takes(x: Tensor, weight: Tensor, *residual: Tensor) -> bool:
    limits = {"a_width_of_at_most_16384": len(weight) <= 16384, "a_weight_per_column": weight.shape == x.shape[-1:]}
    return takes("RMSNorm", x, weight, *residual, **limits)


class TritonRMSNorm(RMSNorm):
    """Without a residual, torch's own fused kernel is preferred."""

    name = "Triton"

    def __call__(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch_fuses(x, weight) or not _takes(x, weight):
            return super().__call__(x, weight, eps)
        return _AddAndNorm.apply(x, None, weight, eps)

    def of_sum(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if x.dtype == residual.dtype and x.shape == residual.shape and _takes(x, weight, residual):
            return _AddAndNorm.apply(x, residual, weight, eps)
        return super().of_sum(x, residual, weight, eps)
