"""Grouped matmuls, in which each expert's consecutive rows are multiplied by its own matrix. There is no autograd."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import add_matmul_, matmul


class RowGroups:
    """The number of consecutive rows of each expert. It is copied between host and device only when needed."""

    def __init__(self, counts: Sequence[int] | Tensor, device: torch.device, padded_to: int | None = None) -> None:
        """A tensor of `counts` is int32, on `device`. The last expert also takes the padding up to row `padded_to`."""
        self.device, self.size = device, len(counts)
        if isinstance(counts, Tensor):
            self.ends = counts.cumsum(0, dtype=torch.int32)
            if padded_to is not None:
                self.ends[-1:].fill_(padded_to)
        else:
            self.counts = list(counts)

    @classmethod
    def of(cls, tokens_per_expert: "Tensor | Sequence[int] | RowGroups", rows: Tensor) -> "RowGroups":
        """From the `tokens_per_expert` of Megatron's interface."""
        if isinstance(tokens_per_expert, RowGroups):
            return tokens_per_expert
        if isinstance(tokens_per_expert, Tensor):
            tokens_per_expert = getattr(tokens_per_expert, "host_counts", None) or tokens_per_expert.tolist()
        counts = list(tokens_per_expert)
        if sum(counts) != len(rows) or min(counts) < 0:
            raise ValueError(f"tokens_per_expert {counts} must be counts, not offsets, that sum to {len(rows)} rows")
        return cls(counts, rows.device)

    def as_tensor(self) -> Tensor:
        """Megatron's `tokens_per_expert`. The tensor carries its values as a list, so that `of` needs no host sync."""
        tensor = torch.tensor(self.counts, device="cpu")
        tensor.host_counts = self.counts  # type: ignore[attr-defined]
        return tensor

    @functools.cached_property
    def counts(self) -> list[int]:
        """The counts on the host. Reading them may be a host sync."""
        return [end - start for start, end in itertools.pairwise([0, *self.ends.tolist()])]

    @functools.cached_property
    def ends(self) -> Tensor:
        """Running totals in int32, on the device."""
        ends = torch.tensor(list(itertools.accumulate(self.counts)), dtype=torch.int32, device="cpu")
        return device.to_device(ends, self.device)

    @functools.cached_property
    def wide_ends(self) -> Tensor:
        """The same in int64, for Ascend's kernels."""
        return self.ends.long()

    @functools.cached_property
    def _is_empty(self) -> Tensor:
        return (self.ends == F.pad(self.ends[:-1], (1, 0))).view(-1, 1, 1)

    def zero_the_empty_(self, per_expert: Tensor) -> Tensor:
        """Zeroes the [K, N] result of each expert without rows, which a kernel may leave unwritten."""
        if "counts" in vars(self) and all(self.counts):
            return per_expert
        return per_expert.masked_fill_(self._is_empty, 0)

    def occupied(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, and their range."""
        for expert, (count, end) in enumerate(zip(self.counts, itertools.accumulate(self.counts), strict=True)):
            if count:
                yield expert, slice(end - count, end)


def torch_takes(rows: Tensor, weights: Tensor) -> bool:
    """Whether torch's own grouped matmul accepts these tensors."""
    alignment = 16 // rows.element_size()
    return (
        len(rows) > 0
        and len(weights) < 1024
        and device.has_grouped_matmul(rows.dtype, rows.device.type)
        and rows.is_contiguous()
        and all(n % alignment == 0 for n in (*weights.shape[1:], rows.storage_offset(), weights.storage_offset()))
    )


def add_weight_grad_with_torch_(total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
    """In one call of torch's grouped matmul, which rounds the product to the inputs' dtype."""
    total.add_(groups.zero_the_empty_(F.grouped_mm(rows.t(), grad_output, offs=groups.ends)))


class GroupedProducts:
    """The three products of a grouped linear layer. `weights` and `total` are [experts, in, out], maybe transposed."""

    name = "torch"

    def plain(self) -> "GroupedProducts":
        """These products without quantisation."""
        return self

    def for_stacks(self, *stacks: Tensor) -> "GroupedProducts":
        """These products, for weights that are slices of the given contiguous [experts, in, out] tensors."""
        return self

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        if torch_takes(rows, weights):
            return F.grouped_mm(rows, weights, offs=groups.ends)
        product = rows.new_empty(len(rows), weights.shape[2])
        for expert, own in groups.occupied() if len(rows) else ():
            matmul(rows[own], weights[expert], out=product[own])
        return product

    def add_forward_(self, total: Tensor, rows: Tensor, weights: Tensor, groups: RowGroups) -> None:
        total.add_(self.forward(rows, weights, groups))

    def input_grad(self, grad_output: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return self.forward(grad_output, weights.mT, groups)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        if rows.is_cuda and total.dtype == rows.dtype and all(torch_takes(x, total) for x in (rows, grad_output)):
            add_weight_grad_with_torch_(total, rows, grad_output, groups)
            return
        for expert, own in groups.occupied() if len(rows) else ():
            add_matmul_(total[expert], rows[own].t(), grad_output[own])
