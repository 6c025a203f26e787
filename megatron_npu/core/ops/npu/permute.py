"""`npu_moe_token_permute` and `npu_moe_token_unpermute`, which move a row for every slot.

Where a few slots are empty, as those of zero experts are, each gets a spare row after all the others.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float
from megatron_npu.core.ops.numerics import constant
from megatron_npu.core.ops.permute import FusedPermuter, Permutation, Routing


def _takes(x: Tensor, slots: Tensor, layout: Routing | Permutation) -> bool:
    if not on_npu(x) or x.numel() == 0 or slots.numel() == 0:
        return False
    limits = {
        "equally many rows for each token (no capacity, and all-to-all if EP > 1)": (
            layout.is_mostly_full or not layout.has_empty_slots
        ),
        "at most 512 experts for a token": slots.shape[1] <= 512,
        "fewer than 16777215 rows": slots.numel() < 16777215,
        **same_float(x),
    }
    return within_limits("The token permutation", limits)


def _with_spare_rows(permutation: Permutation) -> Tensor:
    if not permutation.has_empty_slots:
        return permutation.places
    places = permutation.places.view(-1)
    is_empty = places < 0
    spare = len(places) - is_empty.cumsum(0, dtype=torch.int32)
    return torch.where(is_empty, spare, places).view(permutation.places.shape)


class AscendPermuter(FusedPermuter):
    name = "npu_moe_token_permute, npu_moe_token_unpermute"

    def sort(self, routing: Routing) -> tuple[Permutation, Tensor]:
        """Permutes the routing weights as rows of width 1, which also gives the row of each slot."""
        if not _takes(routing.weights, routing.experts, routing):
            return super().sort(routing)
        columns = (x.detach().contiguous().view(-1, 1) for x in (routing.weights, routing.experts))
        row_weights, places = torch.ops.npu.npu_moe_token_permute(*columns)
        places, rows = places.view(routing.experts.shape), routing.most_rows
        if not routing.has_empty_slots:
            return Permutation(places, rows), row_weights.view(-1)
        places = places.masked_fill(routing.experts == len(routing.counts), -1)
        return Permutation(places, rows, True, True, True), row_weights.view(-1)[:rows]

    def spread(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        """The kernel sorts by expert index. Passing the target rows as the indices makes it produce any order."""
        if not _takes(tokens, permutation.places, permutation):
            return super().spread(tokens, permutation)
        rows = torch.ops.npu.npu_moe_token_permute(tokens.detach().contiguous(), _with_spare_rows(permutation))[0]
        rows = rows[: permutation.rows] if permutation.has_empty_slots else rows
        if permutation.has_padding:
            rows.masked_fill_((permutation.token_of_row == len(tokens))[:, None], 0)
        return rows

    def collect(self, rows: Tensor, permutation: Permutation) -> Tensor:
        if not _takes(rows, places := permutation.places, permutation):
            return super().collect(rows, permutation)
        if permutation.has_empty_slots:
            rows, ones = F.pad(rows, (0, 0, 0, places.numel() - len(rows))), (places >= 0).to(rows.dtype)
        else:
            ones = constant(places.shape, 1, rows.dtype, rows.device)  # without probs, the kernel does not sum
        places = _with_spare_rows(permutation)
        return torch.ops.npu.npu_moe_token_unpermute(rows.detach().contiguous(), places.view(-1), probs=ones)
