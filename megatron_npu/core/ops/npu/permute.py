"""`npu_moe_token_permute` and `npu_moe_token_unpermute`, for routings in which every slot has a row."""

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float
from megatron_npu.core.ops.numerics import constant
from megatron_npu.core.ops.permute import FusedPermuter, Permutation, Routing


def _takes(x: Tensor, slots: Tensor, has_empty_slots: bool) -> bool:
    if not on_npu(x) or x.numel() == 0 or slots.numel() == 0:
        return False
    limits = {
        "equally many rows for each token (no capacity, and all-to-all if EP > 1)": not has_empty_slots,
        "at most 512 experts for a token": slots.shape[1] <= 512,
        "fewer than 16777215 rows": slots.numel() < 16777215,
        **same_float(x),
    }
    return within_limits("The token permutation", limits)


class AscendPermuter(FusedPermuter):
    name = "npu_moe_token_permute, npu_moe_token_unpermute"

    def sort(self, routing: Routing) -> tuple[Permutation, Tensor]:
        """Permuting the weights, as rows of one number, also gives the row of each slot."""
        if not _takes(routing.weights, routing.experts, routing.has_empty_slots):
            return super().sort(routing)
        columns = (x.detach().contiguous().view(-1, 1) for x in (routing.weights, routing.experts))
        row_weights, places = torch.ops.npu.npu_moe_token_permute(*columns)
        return Permutation(places.view(routing.experts.shape), len(places)), row_weights.view(-1)

    def spread(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        """The kernel sorts the copies by their expert. Given their rows instead, it yields any order."""
        if not _takes(tokens, permutation.places, permutation.has_empty_slots):
            return super().spread(tokens, permutation)
        return torch.ops.npu.npu_moe_token_permute(tokens.detach().contiguous(), permutation.places)[0]

    def collect(self, rows: Tensor, permutation: Permutation) -> Tensor:
        if not _takes(rows, places := permutation.places, permutation.has_empty_slots):
            return super().collect(rows, permutation)
        ones = constant(places.shape, 1, rows.dtype, rows.device)  # without probs, the kernel does not sum
        return torch.ops.npu.npu_moe_token_unpermute(rows.detach().contiguous(), places.view(-1), probs=ones)
