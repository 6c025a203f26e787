"""Products of runs of rows with one matrix per run, without autograd."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import add_matmul_, matmul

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

    @functools.cached_property
    def ends(self) -> Tensor:
        """Running totals, on the device."""
        ends = torch.tensor(list(itertools.accumulate(self.counts)), dtype=torch.int32, device="cpu")
        return device.to_device(ends, self.device)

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


def grouped_matmul(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    """[rows, K] x [experts, K, N] -> [rows, N]. `weights` may be a transposed view."""
    if rows.is_cpu and rows.dtype == torch.float32 and torch.get_num_threads() > 1:
        return _in_pairs(rows, weights, groups)
    if _kernel_takes(rows, weights):
        return torch.nn.functional.grouped_mm(rows, weights, offs=groups.ends)
    product = rows.new_empty(len(rows), weights.shape[2])
    for expert, own in groups.occupied():
        matmul(rows[own], weights[expert], out=product[own])
    return product


def add_grouped_weight_grad_(total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
    """total[e] += rows_e.T @ grad_output_e, for a total of [experts, K, N]."""
    for expert, own in groups.occupied():
        add_matmul_(total[expert], rows[own].t(), grad_output[own])
