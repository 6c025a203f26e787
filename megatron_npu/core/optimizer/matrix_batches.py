"""Stacks matrices of one shape for Muon, and gathers each matrix whole on one of its tensor-parallel ranks."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.core.parameters.matrices import Shards
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group, Pending

# Takes and gives [n, rows, columns]. Its result must follow any reordering of the rows or columns, so that shares
# can be joined in any order.
Transform = Callable[[Tensor], Tensor]

_WHAT = "the tensor-parallel shares of matrices"


@dataclasses.dataclass(frozen=True)
class MatrixBatch:
    shards: list[Shards]
    group: Group
    counts: list[int]  # the matrices that each rank works on
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.shards[0].shape

    @property
    def own(self) -> int:
        return self.counts[self.group.rank]

    @property
    def _split_axis(self) -> int | None:
        """The axis of a stack that is split over TP. None if each rank has the whole matrices."""
        local = self.shards[0].local_shape
        return None if local == self.shape else 1 if local[0] != self.shape[0] else 2

    @property
    def own_bytes(self) -> int:
        return self.own * math.prod(self.shape) * self.dtype.itemsize

    @property
    def stacked_bytes(self) -> int:
        return sum(self.counts) * math.prod(self.shards[0].local_shape) * self.dtype.itemsize

    @property
    def sent_bytes(self) -> int:
        share, others = self.stacked_bytes // sum(self.counts), sum(self.counts) - self.own
        return share * (self.own * (self.group.size - 1) + (others if self._split_axis else 0))

    def _pairs(self, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        places = stacked.split(list(map(len, self.shards)))
        return (pair for shards, place in zip(self.shards, places, strict=True) for pair in shards.paired_with(place))

    def send(self) -> Pending:
        first = self.shards[0]
        stacked = first.parts[0].new_empty(sum(self.counts), *first.local_shape, dtype=self.dtype)
        for part, place in self._pairs(stacked):
            place.copy_(part)
        if self._split_axis is None:
            return Pending(stacked.split(self.counts)[self.group.rank])
        return collectives.all_to_all(stacked, self.counts, [self.own] * self.group.size, self.group, _WHAT)

    def transformed(self, received: Tensor, transform: Transform) -> Tensor:
        """The results of this rank's matrices, as the shares of each rank in turn."""
        ranks, axis = self.group.size, self._split_axis
        if not self.own:
            return received
        if axis is None:
            return transform(received).expand(ranks, -1, -1, -1).flatten(0, 1)
        wholes = received.unflatten(0, (ranks, -1)).movedim(0, axis).flatten(axis, axis + 1)
        return transform(wholes).unflatten(axis, (ranks, -1)).movedim(axis, 0).flatten(0, 1)

    def send_back(self, shares: Tensor) -> Pending:
        return collectives.all_to_all(shares, [self.own] * self.group.size, self.counts, self.group, _WHAT)

    def put_back(self, stacked: Tensor) -> None:
        for part, place in self._pairs(stacked):
            part.copy_(place)


def _stacks(alike: Sequence[Shards], most: int) -> Iterator[list[Shards]]:
    """Lists that each hold `most` matrices, and the rest."""
    stack, room = list[Shards](), most
    for shards in alike:
        while len(shards):
            stack.append(shards[:room])
            shards, room = shards[room:], room - len(stack[-1])
            if not room:
                yield stack
                stack, room = [], most
    if stack:
        yield stack


def plan_rounds(all_shards: Sequence[Shards], group: Group, dtype: torch.dtype, most: int) -> list[list[MatrixBatch]]:
    """The ranks work on a round's batches together. A round gives each rank about `most` elements, or one matrix."""
    kinds: dict[tuple[tuple[int, int], tuple[int, int]], list[Shards]] = {}
    for shards in all_shards:
        kinds.setdefault((shards.shape, shards.local_shape), []).append(shards)
    rounds, ranks, turn, room = list[list[MatrixBatch]](), group.size, 0, 0
    for (shape, _), alike in kinds.items():
        for stack in _stacks(alike, max(most // math.prod(shape), 1) * ranks):
            count = sum(map(len, stack))
            # The remainder is assigned round-robin, continuing from the previous stack.
            counts = [count // ranks + ((rank - turn) % ranks < count % ranks) for rank in range(ranks)]
            if count * math.prod(shape) > room:
                rounds.append([])
                room = most * ranks
            rounds[-1].append(MatrixBatch(stack, group, counts, dtype))
            turn, room = turn + count, room - count * math.prod(shape)
    return rounds


def transform_round_(batches: Sequence[MatrixBatch], transform: Transform) -> None:
    """All transfers come before or after all the work, so that no rank waits for another's matrices in between."""
    received = [pending.wait() for pending in [batch.send() for batch in batches]]
    results = [batch.transformed(received.pop(0), transform) for batch in batches]
    for batch, pending in [(batch, batch.send_back(results.pop(0))) for batch in batches]:
        batch.put_back(pending.wait())
