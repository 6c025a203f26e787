"""Ulysses context parallelism: the ranks split the sequence, except inside attention, where they split the heads.

As in Megatron, the sequence is 2 * CP chunks, of which rank r holds chunks r and 2 * CP - 1 - r.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor

from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import ConfigError


def _chunks(whole: Tensor, axis: int, ranks: int) -> list[Tensor]:
    """The 2 * ranks chunks of a sequence, ordered by the rank that holds them."""
    if whole.shape[axis] % (2 * ranks):
        raise ConfigError(
            f"a sequence of {whole.shape[axis]} cannot be split over {ranks} context-parallel ranks; "
            f"make it a multiple of {2 * ranks}"
        )
    chunks = whole.chunk(2 * ranks, axis)
    return [chunks[index] for rank in range(ranks) for index in (rank, -1 - rank)]


def own_positions(whole: Tensor, axis: int, group: Group) -> Tensor:
    if group.size == 1:
        return whole
    return torch.cat(_chunks(whole, axis, group.size)[2 * group.rank : 2 * group.rank + 2], axis)


def in_order(by_rank: Tensor, ranks: int) -> Tensor:
    """Restores the order of a sequence whose first axis is the ranks' parts, concatenated."""
    chunks = by_rank.chunk(2 * ranks)
    return torch.cat([*chunks[::2], *chunks[::-2]])


class AllToAll(torch.autograd.Function):
    """Within each group of `len(blocks)` adjacent ranks, block r goes to the group's rank r.

    This all-to-all is its own inverse, so backward runs it again.
    """

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, group: Group, what: str) -> Tensor:
        ctx.group, ctx.what = group, what
        counts = [int(rank // len(blocks) == group.rank // len(blocks)) for rank in range(group.size)]
        return collectives.all_to_all(blocks, counts, counts, group, what).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(grad, ctx.group, f"the gradient of {ctx.what}"), None, None


def ulysses_attention(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    name: str = "attention",
    contiguous: bool = False,
    degree: int | None = None,
) -> Tensor:
    """Runs `attend` on the whole sequence. The inputs and the result are [s / ranks, b, heads, d].

    With `contiguous`, rank r holds the r-th contiguous part of the sequence. With a `degree`, only that many adjacent
    ranks exchange heads, and `attend` gets the positions that those ranks hold, in order.
    """
    ranks = degree or group.size
    if ranks == 1:
        return attend(query, key, value)
    if query.shape[2] % ranks:
        raise ConfigError(
            f"{query.shape[2]} attention heads per rank cannot be split over {ranks} context-parallel ranks; "
            "lower --context-parallel-size or --tensor-model-parallel-size"
        )
    if (copies := ranks // math.gcd(key.shape[2], ranks)) > 1:  # too few groups for each rank to get whole ones
        key, value = (repeat(x, "s b groups d -> s b (groups copies) d", copies=copies) for x in (key, value))

    # One all-to-all carries the queries, the keys and the values.
    parts = [rearrange(x, "s b (rank heads) d -> rank s b (heads d)", rank=ranks) for x in (query, key, value)]
    whole = AllToAll.apply(torch.cat(parts, -1), group, f"the queries, keys and values of {name}").flatten(0, 1)
    whole = (whole if contiguous else in_order(whole, ranks)).split([part.shape[-1] for part in parts], -1)
    context = attend(
        *(part.unflatten(-1, (-1, x.shape[-1])) for part, x in zip(whole, (query, key, value), strict=True))
    )
    context = context if contiguous else torch.cat(_chunks(context, 0, ranks))
    context = AllToAll.apply(context.unflatten(0, (ranks, -1)), group, f"the output of {name}")
    return rearrange(context, "rank s b heads ... -> s b (rank heads) ...")
