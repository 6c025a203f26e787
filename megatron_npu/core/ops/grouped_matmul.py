"""Products of runs of rows with one matrix per run, without autograd."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import add_matmul_, matmul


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


def grouped_matmul(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    """[rows, K] x [experts, K, N] -> [rows, N]. `weights` may be a transposed view."""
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
