"""Products of runs of rows with one matrix per run, without autograd."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import add_matmul_, matmul
from megatron_npu.core.ops.npu import grouped_matmul as ascend

_FEW_ROWS = 384


@dataclasses.dataclass
class RowGroups:
    """How many consecutive rows each expert has, known on the host."""

    counts: list[int]
    device: torch.device

    @classmethod
    def of(cls, tokens_per_expert: Tensor | Sequence[int], rows: Tensor) -> "RowGroups":
        if isinstance(tokens_per_expert, Tensor):
            tokens_per_expert = getattr(tokens_per_expert, "host_counts", None) or tokens_per_expert.tolist()
        counts = list(tokens_per_expert)
        if sum(counts) != len(rows) or min(counts) < 0:
            raise ValueError(f"tokens_per_expert {counts} must be counts, not offsets, that sum to {len(rows)} rows")
        return cls(counts, rows.device)

    def as_tensor(self) -> Tensor:
        """Megatron's `tokens_per_expert`. It remembers its values, so that `of` need not read them back."""
        tensor = torch.tensor(self.counts, device="cpu")
        tensor.host_counts = self.counts  # type: ignore[attr-defined]
        return tensor

    def _running_totals(self, dtype: torch.dtype) -> Tensor:
        ends = torch.tensor(list(itertools.accumulate(self.counts)), dtype=dtype, device="cpu")
        return device.to_device(ends, self.device)

    @functools.cached_property
    def ends(self) -> Tensor:
        """Running totals, on the device."""
        return self._running_totals(torch.int32)

    @functools.cached_property
    def wide_ends(self) -> Tensor:
        """The same in int64, for Ascend's kernels."""
        return self._running_totals(torch.int64)

    def zero_the_empty_(self, per_expert: Tensor) -> Tensor:
        """Kernels may leave the [K, N] of an expert without rows unwritten."""
        if all(self.counts):
            return per_expert
        is_empty = device.to_device(torch.tensor([not count for count in self.counts], device="cpu"), self.device)
        return per_expert.masked_fill_(is_empty[:, None, None], 0)

    def occupied(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, and their range."""
        for expert, (count, end) in enumerate(zip(self.counts, itertools.accumulate(self.counts), strict=True)):
            if count:
                yield expert, slice(end - count, end)


def _kernel_takes(rows: Tensor, weights: Tensor) -> bool:
    alignment = 16 // rows.element_size()
    return (
        len(rows) > 0
        and len(weights) < 1024
        and device.has_grouped_matmul(rows)
        and device.has_fast_matmul(rows.dtype, rows.device.type)
        and rows.is_contiguous()
        and all(n % alignment == 0 for n in (*weights.shape[1:], rows.storage_offset(), weights.storage_offset()))
    )


def _two_of(tensor: Tensor, first: int, second: int, length: int | None = None) -> Tensor:
    """`tensor[[first, second]]`, or the windows of `length` that start there, without a copy."""
    one = tensor[first] if length is None else tensor[first : first + length]
    return one.as_strided((2, *one.shape), ((second - first) * tensor.stride(0), *one.stride()))


def _in_pairs(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    """Two experts of similar load per call: CPU threads share one small product badly, and two of them well."""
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


def grouped_matmul(rows: Tensor, weights: Tensor, groups: RowGroups, *, npu_kernel: bool = False) -> Tensor:
    """[rows, K] x [experts, K, N] -> [rows, N]. `weights` may be a transposed view."""
    if npu_kernel and ascend.takes(rows, weights, weights.shape):
        return ascend.grouped_matmul(rows, weights, groups.wide_ends)
    if rows.is_cpu and rows.dtype == torch.float32 and torch.get_num_threads() > 1:
        return _in_pairs(rows, weights, groups)
    if _kernel_takes(rows, weights):
        return torch.nn.functional.grouped_mm(rows, weights, offs=groups.ends)
    product = rows.new_empty(len(rows), weights.shape[2])
    for expert, own in groups.occupied():
        matmul(rows[own], weights[expert], out=product[own])
    return product


def add_weight_grad_with_torch_(total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
    """In one call of torch's grouped matmul, which rounds the product to the inputs' dtype."""
    total.add_(groups.zero_the_empty_(torch.nn.functional.grouped_mm(rows.t(), grad_output, offs=groups.ends)))


def _add_weight_grad_on_npu_(total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
    total, rows, grad_output = ascend.as_stored(total, rows, grad_output)
    if ascend.accumulates(total, rows):
        ascend.add_weight_grad_(total, rows, grad_output, groups.wide_ends)
    else:
        total.add_(groups.zero_the_empty_(ascend.weight_grad(rows, grad_output, groups.wide_ends)))


def add_grouped_weight_grad_(
    total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups, *, npu_kernel: bool = False
) -> None:
    """total[e] += rows_e.T @ grad_output_e, for a total of [experts, K, N], which may be a transposed view."""
    if npu_kernel and ascend.takes(rows, grad_output, total.shape):
        _add_weight_grad_on_npu_(total, rows, grad_output, groups)
    elif rows.is_cuda and total.dtype == rows.dtype and all(_kernel_takes(x, total) for x in (rows, grad_output)):
        add_weight_grad_with_torch_(total, rows, grad_output, groups)
    else:
        for expert, own in groups.occupied():
            add_matmul_(total[expert], rows[own].t(), grad_output[own])


class GroupedProducts:
    """The three products of a grouped linear layer. A subclass computes them in another number format."""

    npu_kernel = True

    def __init__(self, npu_kernel: bool = True) -> None:
        self.npu_kernel = npu_kernel

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return grouped_matmul(rows, weights, groups, npu_kernel=self.npu_kernel)

    def input_grad(self, grad_output: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        """`weights` is [experts, in, out], as in `forward`."""
        return grouped_matmul(grad_output, weights.mT, groups, npu_kernel=self.npu_kernel)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        add_grouped_weight_grad_(total, rows, grad_output, groups, npu_kernel=self.npu_kernel)
