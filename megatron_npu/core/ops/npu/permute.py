"""`npu_moe_token_permute` and `npu_moe_token_unpermute`. `places` is int32 [tokens, k]: the row of each copy."""

import torch
from torch import Tensor

from megatron_npu.core.ops.npu import on_npu, same_float, within_limits

_OP = "The token permutation"


def places(rows_by_token: Tensor, tokens: int, most_copies: int | None) -> Tensor | None:
    """None for a routing that the kernels do not take. No token has more rows than `most_copies`."""
    rows = len(rows_by_token)
    if not on_npu(rows_by_token) or rows == 0:
        return None
    limits = {
        "equally many rows for each token (no capacity, and all-to-all if EP > 1)": tokens * (most_copies or 0) == rows,
        "at most 512 experts for a token": rows // tokens <= 512,
        "fewer than 16777215 rows": rows < 16777215,
    }
    return rows_by_token.int().view(tokens, -1) if within_limits(_OP, limits) else None


def takes(x: Tensor) -> bool:
    return x.numel() > 0 and within_limits(_OP, same_float(x))


def spread(tokens: Tensor, places: Tensor) -> Tensor:
    """The kernel sorts the copies by their expert. Given their rows instead, it yields any order."""
    return torch.ops.npu.npu_moe_token_permute(tokens.detach().contiguous(), places)[0]


def collect(rows: Tensor, places: Tensor) -> Tensor:
    ones = rows.new_ones(places.shape)  # without probs, the kernel reorders and does not sum
    return torch.ops.npu.npu_moe_token_unpermute(rows.detach().contiguous(), places.view(-1), probs=ones)
