"""Grouped products whose row ends stay on the device, in one launch each."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups, torch_takes
from megatron_npu.core.ops.triton import blocks, launch, power_of_two, takes


@triton.jit
def _grouped_matmul(
    rows: tl.tensor,
    weights: tl.tensor,
    product: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    in_stride: tl.tensor,
    out_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_SUM: tl.constexpr,
) -> None:
    """Each expert's rows begin a new tile. The grid has room for the worst case, and the spare programs do nothing."""
    tile = tl.program_id(0) // tl.cdiv(OUT, BLOCK_OUT)
    outs = tl.program_id(0) % tl.cdiv(OUT, BLOCK_OUT) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    each = tl.arange(0, BLOCK_EXPERTS)
    all_ends = tl.load(ends + each, mask=each < EXPERTS, other=0)
    all_starts = tl.load(ends + each - 1, mask=(each > 0) & (each < EXPERTS), other=0)
    tiles = tl.cdiv(all_ends - all_starts, BLOCK_ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < EXPERTS:
        start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
        own = start + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        is_row, is_out = (own < tl.load(ends + expert))[:, None], (outs < OUT)[None, :]
        ins = tl.arange(0, BLOCK_SUM)
        left = rows + own.to(tl.int64)[:, None] * IN + ins[None, :]
        right = weights + expert.to(tl.int64) * expert_stride + ins[:, None] * in_stride + outs[None, :] * out_stride
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
        for done in range(0, IN, BLOCK_SUM):
            a = tl.load(left, mask=is_row & (ins < IN - done)[None, :], other=0.0)
            b = tl.load(right, mask=is_out & (ins < IN - done)[:, None], other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            left += BLOCK_SUM
            right += BLOCK_SUM * in_stride
        tl.store(product + own.to(tl.int64)[:, None] * OUT + outs[None, :], total, mask=is_row & is_out)


@triton.jit
def _grouped_weight_grad(
    total: tl.tensor,
    rows: tl.tensor,
    grad: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    in_stride: tl.tensor,
    out_stride: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_SUM: tl.constexpr,
) -> None:
    """One program sums one tile over all of an expert's rows, and so is the only one to write it."""
    expert = tl.program_id(1)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    count = tl.load(ends + expert) - start
    if count > 0:
        ins = tl.program_id(0) // tl.cdiv(OUT, BLOCK_OUT) * BLOCK_IN + tl.arange(0, BLOCK_IN)
        outs = tl.program_id(0) % tl.cdiv(OUT, BLOCK_OUT) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
        step = tl.arange(0, BLOCK_SUM)[:, None]
        left = rows + (start.to(tl.int64) + step) * IN + ins[None, :]
        right = grad + (start.to(tl.int64) + step) * OUT + outs[None, :]
        product = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
        for done in range(0, count, BLOCK_SUM):
            a = tl.load(left, mask=(step < count - done) & (ins < IN)[None, :], other=0.0)
            b = tl.load(right, mask=(step < count - done) & (outs < OUT)[None, :], other=0.0)
            product = tl.dot(tl.trans(a), b, product, input_precision="ieee")
            left += BLOCK_SUM * IN
            right += BLOCK_SUM * OUT
        place = total + expert.to(tl.int64) * expert_stride + ins[:, None] * in_stride + outs[None, :] * out_stride
        inside = (ins < IN)[:, None] & (outs < OUT)[None, :]
        tl.store(place, tl.load(place, mask=inside).to(tl.float32) + product, mask=inside)


def _tiling(dtype: torch.dtype) -> tuple[int, int, dict[str, Any]]:
    """A tile's side, the length summed at a time, and the launch's options. They need 96 KiB of shared memory."""
    return (128, 64, {"num_warps": 8, "num_stages": 3}) if dtype.itemsize == 2 else (64, 32, {"num_warps": 4})


def _takes(rows: Tensor, other: Tensor, matrices: Tensor) -> bool:
    reach = sum((size - 1) * stride for size, stride in zip(matrices.shape[1:], matrices.stride()[1:], strict=True))
    return takes(
        "The grouped matmul",
        *(rows, other, matrices),
        factors_of_one_dtype=rows.dtype == other.dtype,
        at_most_4096_experts_on_a_rank=len(matrices) <= 4096,
        matrices_within_a_billion_elements=reach < 2**30,
    )


class TritonGroupedProducts(GroupedProducts):
    """torch's own kernel computes the forward product and the input's gradient on cards where it never waits."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.uses_torch = device.has_grouped_kernel(dtype)
        self.name = "torch, with Triton for the weight gradient" if self.uses_torch else "Triton"

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        if (self.uses_torch and torch_takes(rows, weights)) or not _takes(rows, weights, weights):
            return super().forward(rows, weights, groups)
        (experts, inner, outer), (side, depth, options) = weights.shape, _tiling(rows.dtype)
        product, block_out = rows.new_empty(len(rows), outer), power_of_two(outer, side, 16)
        launch(
            _grouped_matmul,
            ((len(rows) // side + min(experts, len(rows))) * blocks(outer, block_out),),
            *(rows.contiguous(), weights, product, groups.ends, *weights.stride()),
            *(experts, inner, outer, power_of_two(experts), side, block_out, power_of_two(inner, depth, 16)),
            **options,
        )
        return product

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        if not _takes(rows, grad_output, total):
            super().add_weight_grad_(total, rows, grad_output, groups)
            return
        (experts, inner, outer), (side, depth, options) = total.shape, _tiling(rows.dtype)
        block_in, block_out = power_of_two(inner, side, 16), power_of_two(outer, side, 16)
        launch(
            _grouped_weight_grad,
            (blocks(inner, block_in) * blocks(outer, block_out), experts),
            *(total, rows.contiguous(), grad_output.contiguous(), groups.ends, *total.stride()),
            *(inner, outer, block_in, block_out, depth),
            **options,
        )
