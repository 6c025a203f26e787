"""Copying tokens to one row per chosen expert, sorted by expert, and summing such rows back into tokens.

A slot is one of a token's choices. Indices are int32 throughout, and nothing here waits for the device.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.numerics import constant, sorting_order

_PADDING_BAG = 64  # rows; a device sums each bag one row after another


@dataclasses.dataclass(frozen=True)
class Routing:
    """Where each token goes. An empty slot has the number of experts as its expert, and a weight of 0."""

    experts: Tensor  # [tokens, slots]
    weights: Tensor  # [tokens, slots]
    counts: Tensor  # [experts]: the number of slots of each expert
    has_empty_slots: bool = False
    capacity: int | None = None  # no expert has more slots
    is_padded: bool = False  # rows of zeros fill each expert up to the capacity
    left_out: int = 0  # padding positions that were removed from the tokens, but count towards the capacity
    is_mostly_full: bool = False  # so few slots are empty that a kernel may as well move a row for each

    @classmethod
    def from_dense(cls, probs: Tensor, routing_map: Tensor) -> "Routing":
        """From Megatron's two [tokens, experts] tensors. Each token gets a slot for every expert."""
        routing_map, count = routing_map.bool(), routing_map.shape[1]
        experts = torch.where(routing_map, torch.arange(count, dtype=torch.int32, device=probs.device), count)
        return cls(experts, probs, routing_map.sum(0, dtype=torch.int32), has_empty_slots=True)

    def dense(self) -> tuple[Tensor, Tensor]:
        """Megatron's `probs` and `routing_map`, which pad an expert with the first tokens that did not choose it."""
        index, count = self.experts.long(), len(self.counts)
        blank = self.weights.new_zeros(len(index), count + self.has_empty_slots)
        probs = blank.scatter(1, index, self.weights)[:, :count]
        routing_map = torch.zeros_like(blank, dtype=torch.bool).scatter_(1, index, True)[:, :count]
        if self.is_padded:
            free = (self.capacity or 0) - self.counts
            routing_map = routing_map | ((~routing_map).cumsum(0, dtype=torch.int32) <= free)
        return probs.contiguous(), routing_map.contiguous()

    @property
    def most_rows(self) -> int:
        """An upper bound on the number of rows. It is exact without empty slots, or with padding to the capacity."""
        room = self.experts.numel() if self.capacity is None else self.capacity * len(self.counts)
        return room if self.is_padded else min(room, self.experts.numel())


@dataclasses.dataclass
class Permutation:
    places: Tensor  # [tokens, slots]: the row of each slot, or -1 for an empty one
    rows: int
    has_empty_slots: bool = False
    has_padding: bool = False  # rows that belong to no slot
    is_mostly_full: bool = False

    @functools.cached_property
    def _places_or_end(self) -> Tensor:
        """Flat, with one row past the last for the empty slots."""
        return self.places.view(-1) % (self.rows + 1) if self.has_empty_slots else self.places.view(-1)

    def rows_of(self, per_slot: Tensor, padding: float) -> Tensor:
        """Reorders one value for each slot into one value for each row."""
        per_row = per_slot.new_full((self.rows + 1,), padding)
        return per_row.scatter_(0, self._places_or_end.long(), per_slot.reshape(-1))[:-1]

    def slots_of(self, per_row: Tensor) -> Tensor:
        """The inverse of `rows_of`, with 0 for an empty slot."""
        per_row = F.pad(per_row, (0, 1)) if self.has_empty_slots else per_row
        return per_row.index_select(0, self._places_or_end).view(self.places.shape)

    @functools.cached_property
    def token_of_row(self) -> Tensor:
        """The token of each row. A padding row gets the number of tokens."""
        tokens = torch.arange(len(self.places), dtype=torch.int32, device=self.places.device)
        return self.rows_of(tokens[:, None].expand_as(self.places), len(tokens))

    @functools.cached_property
    def bags(self) -> tuple[Tensor, Tensor]:
        """For `embedding_bag`: the rows sorted by token, and each token's offset. Extra bags hold the padding."""
        starts = F.pad((self.places >= 0).sum(1, dtype=torch.int32).cumsum(0, dtype=torch.int32), (1, 0))
        cuts = torch.arange(0, self.rows, _PADDING_BAG, dtype=torch.int32, device=starts.device)
        starts = torch.cat([starts, cuts.maximum(starts[-1:])]) if self.has_padding else starts
        return sorting_order(self.token_of_row, len(self.places)).int(), starts

    def cut_to(self, rows: int) -> "Permutation":
        """Drops the padding after the first `rows` rows, once the host knows how many rows are filled."""
        return self if rows == self.rows else dataclasses.replace(self, rows=rows, has_padding=False)

    def with_rows_moved(self, new_row: Tensor) -> "Permutation":
        """Row r becomes row `new_row[r]`."""
        places = self.slots_of(new_row + 1) - 1 if self.has_empty_slots else self.slots_of(new_row)
        return dataclasses.replace(self, places=places)


class Permuter:
    """`spread` copies tokens to their experts' rows, and `collect` sums the rows back into tokens.

    No method has autograd. The functions `permute`, `unpermute` and `with_gradient_to` add it.
    """

    name = "torch"

    def count(self, experts: Tensor, num_experts: int, sequences: int = 1) -> Tensor:
        """The number of slots of each expert, [sequences, experts]. Token t lies in sequence t % sequences."""
        marks = experts.new_zeros(len(experts), num_experts, dtype=torch.int32)
        marks.scatter_add_(1, experts.long(), constant(experts.shape, 1, torch.int32, experts.device))
        return marks.view(len(marks) // max(sequences, 1), sequences, num_experts).sum(0, dtype=torch.int32)

    def sort(self, routing: Routing) -> tuple[Permutation, Tensor]:
        """Orders `routing.most_rows` rows by expert and then by token. Also returns the routing weight of each row."""
        experts, count = routing.experts.reshape(-1), len(routing.counts)
        order = sorting_order(experts, count)
        places = torch.arange(len(order), dtype=torch.int32, device=order.device)
        if routing.has_empty_slots:
            own = experts.index_select(0, order)
            if routing.is_padded:
                gaps = ((routing.capacity or 0) - routing.counts).cumsum(0, dtype=torch.int32)
                places += F.pad(gaps, (1, 0)).index_select(0, own)
            places.masked_fill_(own == count, -1)
        places = torch.empty_like(places).scatter_(0, order, places).view(routing.experts.shape)
        permutation = Permutation(places, routing.most_rows, routing.has_empty_slots, routing.has_empty_slots)
        return permutation, permutation.rows_of(routing.weights.detach(), 0)

    def spread(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        return next(Permuter.spread_in_parts(self, tokens, permutation, [slice(None)]))

    def spread_in_parts(self, tokens: Tensor, permutation: Permutation, parts: Sequence[slice]) -> Iterator[Tensor]:
        """Each part is copied when it is asked for."""
        tokens = F.pad(tokens, (0, 0, 0, 1)) if permutation.has_padding else tokens
        return (tokens.index_select(0, permutation.token_of_row[part]) for part in parts)

    def collect(self, rows: Tensor, permutation: Permutation) -> Tensor:
        """A gather and a sum in one pass. It is deterministic, which `index_add_` on an accelerator is not."""
        if len(rows) == 0:
            return rows.new_zeros(len(permutation.places), rows.shape[1])
        if not permutation.has_empty_slots:
            return F.embedding_bag(permutation.places, rows.detach(), mode="sum")
        order, starts = permutation.bags
        return F.embedding_bag(order, rows.detach(), starts, mode="sum")[: len(permutation.places)]


class FusedPermuter(Permuter):
    """For kernels that make all rows in one call."""

    def spread_in_parts(self, tokens: Tensor, permutation: Permutation, parts: Sequence[slice]) -> Iterator[Tensor]:
        rows = self.spread(tokens, permutation)
        return (rows[part] for part in parts)


class _Move(torch.autograd.Function):
    """Spreading and collecting are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, permuter: Permuter, permutation: Permutation, spreading: bool) -> Tensor:
        ctx.reverse = permuter, permutation, not spreading
        return (permuter.spread if spreading else permuter.collect)(x, permutation).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.reverse), None, None, None


class _SortedWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, row_weights: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return row_weights.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.permutation.slots_of(grad), None, None


def permute(tokens: Tensor, permuter: Permuter, permutation: Permutation) -> Tensor:
    return _Move.apply(tokens, permuter, permutation, True)


def unpermute(rows: Tensor, permuter: Permuter, permutation: Permutation) -> Tensor:
    return _Move.apply(rows, permuter, permutation, False)


def with_gradient_to(weights: Tensor, row_weights: Tensor, permutation: Permutation) -> Tensor:
    """Returns the `row_weights` from `sort`, with their gradient flowing to the slots' `weights`."""
    return _SortedWeights.apply(weights, row_weights, permutation)
