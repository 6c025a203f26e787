"""The geometry of shards. A box is a rectangular block of a global tensor, given by an offset and a shape."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor
from megatron_npu.core.parameters.sharding import Box

Index = tuple[int, ...]
Extent = tuple[Index, Index]  # offset, shape


class ShardView(NamedTuple):
    """The data of one non-empty box of a shard, with as many axes as the global tensor, and its offset there."""

    shard: ShardedTensor
    offset: Index
    data: torch.Tensor

    @property
    def identity(self) -> tuple[str, Index, Index, str]:
        """Equal on the ranks that hold replicas of this box."""
        return self.shard.key, self.offset, tuple(self.data.shape), str(self.data.dtype)


def boxes_of(shard: ShardedTensor) -> list[ShardView]:
    assert shard.data is not None
    data, origin = shard.data.detach(), tuple(map(int, shard.global_offset))
    if not data.numel():
        return []
    if shard.flattened_range is None:
        return [ShardView(shard, origin, data[(None,) * shard.prepend_axis_num])]
    whole = Box.of(torch.empty(shard.box_shape, device="meta"), origin)
    parts = whole.within(shard.flattened_range.start, shard.flattened_range.stop)
    flat_parts = ((part, data[part.start : part.start + math.prod(part.shape)]) for part in parts)
    return [ShardView(shard, tuple(map(int, part.offset)), run.view(part.shape)) for part, run in flat_parts]


def find_miscovered(whole: Extent, parts: Sequence[Extent]) -> tuple[Index, int] | None:
    """The first element of `whole` that its `parts` do not cover exactly once, and how often they cover it.

    This takes time linear in the parts. The mixed difference of a box's indicator function is +1 or -1 at each corner
    and 0 elsewhere, so the parts tile the whole just when their signed corners cancel its own.
    """
    origin, shape = whole
    if 0 in shape:
        return None
    # A corner at the far end of an axis lies outside the whole. Leaving it out saves the corners of unsplit axes.
    ends = [start + size for start, size in zip(origin, shape, strict=True)]
    corners = Counter({origin: -1})
    for offset, sizes in parts:
        edges = [
            (start,) if start + size == end else (start, start + size)
            for start, size, end in zip(offset, sizes, ends, strict=True)
        ]
        for corner in itertools.product(*edges):
            corners[corner] += -1 if sum(a != b for a, b in zip(corner, offset, strict=True)) % 2 else 1
    first = min((corner for corner, count in corners.items() if count), default=None)
    return None if first is None else (first, 1 + corners[first])
