"""The geometry of shards."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor

Index = tuple[int, ...]
Extent = tuple[Index, Index]  # offset, shape


class Box(NamedTuple):
    """A non-empty view of a shard's data, with as many axes as the global tensor, and its offset there."""

    shard: ShardedTensor
    offset: Index
    data: torch.Tensor

    @property
    def identity(self) -> tuple[str, Index, Index, str]:
        """Equal on the ranks that hold replicas of this box."""
        return self.shard.key, self.offset, tuple(self.data.shape), str(self.data.dtype)


def boxes_of(shard: ShardedTensor) -> list[Box]:
    assert shard.data is not None
    data, origin = shard.data.detach(), tuple(map(int, shard.global_offset))
    if not data.numel():
        return []
    if shard.flattened_range is None:
        return [Box(shard, origin, data[(None,) * shard.prepend_axis_num])]
    extents = list(_cut_flat_range(shard.box_shape, shard.flattened_range.start, shard.flattened_range.stop))
    runs = data.split([math.prod(shape) for _, shape in extents])
    return [
        Box(shard, tuple(int(a + b) for a, b in zip(origin, offset, strict=True)), run.view(shape))
        for (offset, shape), run in zip(extents, runs, strict=True)
    ]


def _cut_flat_range(shape: Index, start: int, stop: int) -> Iterator[Extent]:
    """The boxes, in order, that hold the row-major elements `start` to `stop`: at most two for each axis."""
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        if not within and (rows := (stop - start) // row_size):
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for offset, part in _cut_flat_range(shape[1:], within, end):
                yield (row, *offset), (1, *part)
            start += end - within


def find_miscovered(whole: Extent, parts: Sequence[Extent]) -> tuple[Index, int] | None:
    """The first element of `whole` that its `parts` do not cover exactly once, and how often they cover it.

    This takes time linear in the parts. The mixed difference of a box's indicator function is +1 or -1 at each corner
    and 0 elsewhere, so the parts tile the whole just when their signed corners cancel its own.
    """
    origin, shape = whole
    if 0 in shape:
        return None
    # The far end of an axis adds nothing inside the whole; leaving it out spares the corners of uncut axes.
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
