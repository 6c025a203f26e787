"""Copying tokens to one row per chosen expert, and summing such rows back into tokens."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops import npu
from megatron_npu.core.ops.npu import permute as ascend


def chosen_pairs(routing_map: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The token and the expert of each True in [tokens, experts], ordered by expert and then token.

    Unlike `nonzero`, this does not wait for the device, as the caller knows the `count`.
    """
    seen = routing_map.t().reshape(-1).cumsum(0)
    places = torch.searchsorted(seen, torch.arange(1, count + 1, device=seen.device))
    tokens = max(len(routing_map), 1)
    return places % tokens, places // tokens


def most_copies(routing_map: Tensor) -> Tensor:
    """The most experts that one token has, as a tensor [1] for the caller to read with its counts."""
    return F.pad(routing_map.sum(1), (0, 1)).amax(0, keepdim=True)


@dataclasses.dataclass(frozen=True)
class Permutation:
    token_of_row: Tensor
    rows_by_token: Tensor
    first_of_token: Tensor  # into rows_by_token
    npu_places: Tensor | None = None  # set if Ascend's kernels are to move the rows

    @classmethod
    def build(
        cls, token_of_row: Tensor, routing_map: Tensor, *, npu_kernel: bool = False, most_copies: int | None = None
    ) -> "Permutation":
        """Ascend's kernels need `most_copies`: a bound on the rows of one token, read with the caller's counts."""
        copies, tokens = routing_map.sum(1), len(routing_map)
        # An NPU sorts integers on its slow scalar cores. fp32 holds these exactly.
        keys = token_of_row.float() if npu.on_npu(token_of_row) and tokens <= 2**24 else token_of_row
        rows_by_token = keys.argsort(stable=True)
        places = ascend.places(rows_by_token, tokens, most_copies) if npu_kernel else None
        return cls(token_of_row, rows_by_token, copies.cumsum(0) - copies, places)

    def spread(self, tokens: Tensor, rows: slice = slice(None)) -> Tensor:
        if self.npu_places is not None and ascend.takes(tokens):
            every_row = ascend.spread(tokens, self.npu_places)
            return every_row if rows == slice(None) else every_row[rows]
        return tokens.index_select(0, self.token_of_row[rows])

    def spread_in_parts(self, tokens: Tensor, parts: Sequence[slice]) -> Iterator[Tensor]:
        """Each part is copied when it is asked for, except that Ascend's kernel makes all in one call."""
        if self.npu_places is None:
            return (self.spread(tokens, part) for part in parts)
        every_row = self.spread(tokens)
        return (every_row[part] for part in parts)

    def collect(self, rows: Tensor) -> Tensor:
        """A gather and a sum in one pass. It is deterministic, which `index_add_` on an accelerator is not."""
        if self.npu_places is not None and ascend.takes(rows):
            return ascend.collect(rows, self.npu_places)
        if len(rows) == 0:
            return rows.new_zeros(len(self.first_of_token), rows.shape[1])
        return F.embedding_bag(self.rows_by_token, rows.detach(), self.first_of_token, mode="sum")


class _Move(torch.autograd.Function):
    """Spreading and collecting are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: Permutation, spreading: bool) -> Tensor:
        ctx.permutation, ctx.spreading = permutation, spreading
        return permutation.spread(x) if spreading else permutation.collect(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, ctx.permutation, not ctx.spreading), None, None


def permute(tokens: Tensor, permutation: Permutation) -> Tensor:
    return _Move.apply(tokens, permutation, True)


def unpermute(rows: Tensor, permutation: Permutation) -> Tensor:
    return _Move.apply(rows, permutation, False)
