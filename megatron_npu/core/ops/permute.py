"""Copying tokens to one row per chosen expert, and summing such rows back into tokens."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def chosen_pairs(routing_map: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The token and the expert of each True in [tokens, experts], ordered by expert and then token.

    Unlike `nonzero`, this does not wait for the device, as the caller knows the `count`.
    """
    seen = routing_map.t().reshape(-1).cumsum(0)
    places = torch.searchsorted(seen, torch.arange(1, count + 1, device=seen.device))
    tokens = max(len(routing_map), 1)
    return places % tokens, places // tokens


@dataclasses.dataclass(frozen=True)
class Permutation:
    token_of_row: Tensor
    rows_by_token: Tensor
    first_of_token: Tensor  # into rows_by_token

    @classmethod
    def build(cls, token_of_row: Tensor, routing_map: Tensor) -> "Permutation":
        copies = routing_map.sum(1)
        return cls(token_of_row, token_of_row.argsort(stable=True), copies.cumsum(0) - copies)

    def spread(self, tokens: Tensor, rows: slice = slice(None)) -> Tensor:
        return tokens.index_select(0, self.token_of_row[rows])

    def collect(self, rows: Tensor) -> Tensor:
        """A gather and a sum in one pass. It is deterministic, which `index_add_` on an accelerator is not."""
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
