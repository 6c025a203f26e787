"""Assigns Muon's whole matrices to the data-parallel replicas, and sends the results to the ranks that need them.

A matrix's worker is the replica that orthogonalises it. Its holders are the replicas that own its gradient's elements.
"""

import collections
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.distributed.flat_buffer import Bucket, round_up
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group

ByPeer = dict[int, list[Tensor]]


class Span(NamedTuple):
    """A range of a bucket's gradients."""

    bucket: Bucket
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def by_holder(self, most: int) -> Iterator[tuple[int, "Span"]]:
        """In pieces of at most `most` elements, each with the rank that owns it if the bucket is sharded."""
        share, start = -(-len(self.bucket.grads) // self.bucket.group.size), self.start
        while start < self.stop:
            stop = min(self.stop, start + most, (start // share + 1) * share)
            yield start // share, Span(self.bucket, start, stop)
            start = stop


class Job(NamedTuple):
    """Whole matrices for one replica to work on."""

    spans: list[Span]
    cost: int

    @property
    def home(self) -> int:
        """The rank that holds its largest piece."""
        pieces = (piece for span in self.spans for piece in span.by_holder(span.size))
        return max(pieces, key=lambda piece: piece[1].size)[0]


def assign_workers(jobs: Sequence[Job], ranks: int) -> list[int]:
    """A worker for each job. It goes to its `home` rank unless that exceeds the rank's equal share of the work."""
    fair, loads, workers, left = sum(job.cost for job in jobs) / ranks, [0] * ranks, [job.home for job in jobs], []
    for index, job in enumerate(jobs):
        if loads[workers[index]] + job.cost <= fair:
            loads[workers[index]] += job.cost
        else:
            left.append(index)
    idlest = sorted((load, rank) for rank, load in enumerate(loads))
    for index in sorted(left, key=lambda index: -jobs[index].cost):
        load, workers[index] = idlest[0]
        heapq.heapreplace(idlest, (load + jobs[index].cost, workers[index]))
    return workers


class _Round:
    """One all-to-all, as views of the gradients for each peer.

    `lent` is what this rank holds and the peer works on. `borrowed` is what the peer holds and this rank works on.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lent: ByPeer = collections.defaultdict(list)
        self.borrowed: ByPeer = collections.defaultdict(list)
        self.elements: collections.Counter[int] = collections.Counter()  # that each rank sends and receives


class ShardExchange:
    """For sharded buckets, which cut matrices anywhere: moves each job to its worker, and back.

    A rank moves at most `most` elements at a time. They arrive in the part of the gradient buffer that the worker
    does not own, which is idle during the step.
    """

    def __init__(
        self, jobs: Sequence[Job], workers: Sequence[int], group: Group, dtype: torch.dtype, most: int
    ) -> None:
        self.group, self.dtype, self._rounds = group, dtype, list[_Round]()
        for job, worker in zip(jobs, workers, strict=True):
            for holder, piece in (pair for span in job.spans for pair in span.by_holder(most)):
                if holder != worker:
                    self._add(piece, holder, worker, most)

    def _add(self, piece: Span, holder: int, worker: int, most: int) -> None:
        with_room = (x for x in self._rounds if max(x.elements[holder], x.elements[worker]) + piece.size <= most)
        if (chosen := next(with_room, None)) is None:
            self._rounds.append(chosen := _Round(piece.bucket.grads.device))
        chosen.elements.update({holder: piece.size, worker: piece.size})
        if self.group.rank in (holder, worker):
            views = chosen.lent[worker] if self.group.rank == holder else chosen.borrowed[holder]
            views.append(piece.bucket.grads[piece.start : piece.stop])

    def cost(self) -> tuple[int, int]:
        """This rank's temporary bytes, and those that it sends."""
        sizes = [each.elements[self.group.rank] * self.dtype.itemsize for each in self._rounds]
        return max(sizes, default=0), sum(sizes)

    def to_workers(self) -> None:
        for each in self._rounds:
            self._exchange(each.lent, each.borrowed, each.device)

    def to_holders(self) -> None:
        for each in self._rounds:
            self._exchange(each.borrowed, each.lent, each.device)

    def _exchange(self, sent: ByPeer, received: ByPeer, device: torch.device) -> None:
        peers = range(self.group.size)
        sources, targets = ([view for peer in peers for view in side.get(peer, ())] for side in (sent, received))
        sends, receives = ([sum(map(len, side.get(peer, ()))) for peer in peers] for side in (sent, received))
        packed = torch.empty(sum(sends), dtype=self.dtype, device=device)
        if sources:
            torch._foreach_copy_(packed.split(list(map(len, sources))), sources)
        arrived = collectives.all_to_all(packed, sends, receives, self.group, "the replicas' parts of matrices").wait()
        if targets:
            torch._foreach_copy_(targets, arrived.split(list(map(len, targets))))


class Broadcasts:
    """For buckets that every replica has whole: each worker gives its results to all the others.

    Replicas that each did all the work would drift apart, as an accelerator's kernels may add in any order.
    """

    def __init__(self, jobs: list[Job], workers: list[int], group: Group) -> None:
        self.group, self._runs = group, list[tuple[Span, int]]()
        by_bucket: dict[Bucket, list[tuple[int, int, int]]] = collections.defaultdict(list)
        for job, worker in zip(jobs, workers, strict=True):
            for span in job.spans:
                by_bucket[span.bucket].append((span.start, span.stop, worker))
        for bucket, spans in by_bucket.items():
            before = None
            for start, stop, worker in sorted(spans):
                if before is not None and before[1] == worker and start <= round_up(before[0]):
                    start = self._runs.pop()[0].start
                self._runs.append((Span(bucket, start, stop), worker))
                before = stop, worker

    def cost(self) -> tuple[int, int]:
        size = sum(span.size * span.bucket.grads.itemsize for span, _ in self._runs)
        return 0, size * (self.group.size - 1) // self.group.size

    def to_workers(self) -> None:
        """Every replica already has the whole gradients."""

    def to_holders(self) -> None:
        views = ((span.bucket.grads[span.start : span.stop], worker) for span, worker in self._runs)
        for pending in [collectives.broadcast(view, self.group, "updates of matrices", rank) for view, rank in views]:
            pending.wait()
