"""Multiplies two experts of similar load in one call, because CPU threads share a single small matmul badly."""

import torch
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.matmul import add_matmul_

_FEW_ROWS = 384


def _two_of(tensor: Tensor, first: int, second: int, length: int | None = None) -> Tensor:
    """`tensor[[first, second]]`, or the windows of `length` that start there, without a copy."""
    one = tensor[first] if length is None else tensor[first : first + length]
    return one.as_strided((2, *one.shape), ((second - first) * tensor.stride(0), *one.stride()))


def _in_pairs(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    product = rows.new_empty(len(rows), weights.shape[2])
    waiting = sorted(groups.occupied(), key=lambda item: item[1].stop - item[1].start)
    while waiting:
        expert, own = waiting.pop()
        length = own.stop - own.start
        if not waiting or length > _FEW_ROWS or waiting[-1][1].stop - waiting[-1][1].start < 0.8 * length:
            torch.mm(rows[own], weights[expert], out=product[own])
            continue
        (first, first_rows), (second, second_rows) = sorted([(expert, own), waiting.pop()])
        # The shorter window reaches into its neighbours' rows, whose results are dropped.
        starts = first_rows.start, min(second_rows.start, len(rows) - length)
        both = torch.bmm(_two_of(rows, *starts, length), _two_of(weights, first, second))
        for result, start, wanted in zip(both, starts, (first_rows, second_rows), strict=True):
            product[wanted] = result[wanted.start - start : wanted.stop - start]
    return product


class CpuGroupedProducts(GroupedProducts):
    name = "torch, in pairs of experts"

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        if rows.is_cpu and rows.dtype == torch.float32 and torch.get_num_threads() > 1:
            return _in_pairs(rows, weights, groups)
        return super().forward(rows, weights, groups)

    def add_forward_(self, total: Tensor, rows: Tensor, weights: Tensor, groups: RowGroups) -> None:
        for expert, own in groups.occupied() if len(rows) else ():
            add_matmul_(total[own], rows[own], weights[expert])
