"""The all-to-alls that dispatch rows to their experts and combine the results, without autograd."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permutation, Permuter, Routing
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Pending
from megatron_npu.core.tensor_parallel.mappings import gather_rows, reduce_scatter_rows
from megatron_npu.core.transformer.moe.counts import RowCounts
from megatron_npu.core.transformer.moe.expert_kernel import Batch
from megatron_npu.core.transformer.moe.overlap_groups import group_cuts, reorder_blocks, split_counts
from megatron_npu.core.transformer.moe.placement import ExpertPlacement


def _block_index(sizes: np.ndarray, axes: tuple[int, ...], place: torch.device) -> Tensor | None:
    index = reorder_blocks(sizes, axes)
    return None if index is None else device.to_device(torch.from_numpy(index.astype(np.int32)), place)


@dataclasses.dataclass
class ExpertAllToAll:
    """The dispatch and the combine of one group of rows among the owners of the experts.

    The all-gather and the reduce-scatter over an expert's shards block, because the links between those ranks are fast.
    """

    placement: ExpertPlacement
    sent: np.ndarray  # [owner, group, expert]
    arriving: np.ndarray  # [shard, source, group, expert]
    device: torch.device

    def __post_init__(self) -> None:
        per_source = self.arriving.sum((2, 3))
        self.send_counts = self.sent.sum((1, 2)).tolist()
        self.receive_counts = per_source[self.placement.shards.rank].tolist()
        self.shard_counts = per_source.sum(1).tolist()

    @functools.cached_property
    def _by_expert(self) -> Tensor | None:
        return _block_index(self.arriving, (2, 3, 0, 1), self.device)

    @functools.cached_property
    def _by_source(self) -> Tensor | None:
        return _block_index(self.arriving.transpose(2, 3, 0, 1), (2, 3, 0, 1), self.device)

    def start_dispatch(self, rows: Tensor, what: str) -> Pending:
        return collectives.all_to_all(rows, self.send_counts, self.receive_counts, self.placement.owners, what)

    def finish_dispatch(self, pending: Pending, what: str) -> Tensor:
        """The rows of this rank's experts, sorted by expert."""
        rows, shards = pending.wait(), self.placement.shards
        rows = gather_rows(rows, shards, self.shard_counts, what) if shards.size > 1 else rows
        return rows if self._by_expert is None else rows.index_select(0, self._by_expert)

    def start_combine(self, rows: Tensor, out: Tensor | None, what: str) -> Pending:
        shards = self.placement.shards
        rows = rows if self._by_source is None else rows.index_select(0, self._by_source)
        rows = reduce_scatter_rows(rows, shards, self.shard_counts, what) if shards.size > 1 else rows
        return collectives.all_to_all(rows, self.receive_counts, self.send_counts, self.placement.owners, what, out)


class _NoAllToAll:
    """In place of an ExpertAllToAll, on a rank that has all the experts."""

    def start_dispatch(self, rows: Tensor, what: str) -> Pending:
        return Pending(rows)

    def finish_dispatch(self, pending: Pending, what: str) -> Tensor:
        return pending.wait()

    def start_combine(self, rows: Tensor, out: Tensor | None, what: str) -> Pending:
        return Pending(rows)


def local_groups(routing: Routing, permutation: Permutation) -> tuple[RowGroups, Permutation]:
    """The rows of each expert, if this rank has all experts. Only a dense routing needs its counts on the host."""
    place = routing.counts.device
    if routing.is_padded:
        return RowGroups([routing.capacity or 0] * len(routing.counts), place), permutation
    if not routing.has_empty_slots or routing.capacity is not None:
        return RowGroups(routing.counts, place, permutation.rows if routing.has_empty_slots else None), permutation
    groups = RowGroups(routing.counts.tolist(), place)  # its slots are far more than its rows
    return groups, permutation.cut_to(sum(groups.counts))


@dataclasses.dataclass
class ExchangePlan:
    """The order of the rows and the sizes of the all-to-alls, for one routing.

    Rows are sent in the order (group, owner, expert, token), so that each group is one message to each owner.
    Their probs are small, and go in one message for all groups, in the order `by_expert`.
    """

    name: str
    permuter: Permuter
    permutation: Permutation
    by_expert: Permutation
    probs_all_to_all: ExpertAllToAll | _NoAllToAll
    all_to_alls: Sequence[ExpertAllToAll | _NoAllToAll]
    sent_rows: list[slice]
    arrived_rows: list[slice]
    batches: list[Batch]

    @classmethod
    def local(cls, name: str, permuter: Permuter, routing: Routing, by_expert: Permutation) -> "ExchangePlan":
        groups, order = local_groups(routing, by_expert)
        all_to_all, rows = _NoAllToAll(), [slice(0, order.rows)]
        return cls(name, permuter, order, order, all_to_all, [all_to_all], rows, rows, [Batch(slice(None), groups)])

    @classmethod
    def among_ranks(
        cls,
        name: str,
        permuter: Permuter,
        counts: RowCounts,
        by_expert: Permutation,
        placement: ExpertPlacement,
        groups: int,
    ) -> "ExchangePlan":
        place, cuts = by_expert.places.device, group_cuts(counts.sent.shape[1], groups)
        sent, arriving = split_counts(counts.sent, cuts), split_counts(counts.arriving, cuts)
        all_to_alls = [probs_all_to_all := ExpertAllToAll(placement, sent, arriving, place)]
        if groups > 1:
            all_to_alls = [ExpertAllToAll(placement, sent[:, [g]], arriving[:, :, [g]], place) for g in range(groups)]
        batches = []
        for rows, (low, high) in zip(arriving.sum((0, 1)).tolist(), itertools.pairwise(cuts), strict=True):
            experts = slice(math.floor(low), math.ceil(high))
            batches.append(Batch(experts, RowGroups(rows[experts], place)))
        permutation = by_expert = by_expert.cut_to(int(sent.sum()))
        if (new_row := _block_index(sent.swapaxes(0, 1), (1, 0, 2), place)) is not None:
            permutation = by_expert.with_rows_moved(new_row)
        sent_rows = _consecutive(sent.sum((0, 2)).tolist())
        arrived_rows = _consecutive(arriving.sum((0, 1, 3)).tolist())
        return cls(
            name, permuter, permutation, by_expert, probs_all_to_all, all_to_alls, sent_rows, arrived_rows, batches
        )

    def outgoing(self, tokens: Tensor) -> Iterator[Tensor]:
        """The rows of each group in turn."""
        return self.permuter.spread_in_parts(tokens, self.permutation, self.sent_rows)


def _consecutive(sizes: list[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


class RowExchange:
    """Dispatches one tensor's rows group by group, and combines what comes back. Errors name it by `content`."""

    def __init__(self, plan: ExchangePlan, content: str) -> None:
        self.plan, self.content = plan, content
        self._dispatches: dict[int, Pending] = {}
        self._combines: list[Pending] = []
        self._returned: Tensor | None = None

    def _what(self, direction: str, group: int) -> str:
        part = f"part {group + 1} of {len(self.plan.all_to_alls)}"
        return f"{self.content} {direction} the experts of {self.plan.name} ({part})"

    def start_dispatch(self, group: int, rows: Tensor) -> None:
        self._dispatches[group] = self.plan.all_to_alls[group].start_dispatch(rows, self._what("going to", group))

    def finish_dispatch(self, group: int) -> Tensor:
        return self.plan.all_to_alls[group].finish_dispatch(self._dispatches.pop(group), self._what("going to", group))

    def start_combine(self, group: int, rows: Tensor) -> None:
        out = None
        if len(self.plan.all_to_alls) > 1:
            if self._returned is None:
                self._returned = rows.new_empty(self.plan.sent_rows[-1].stop, rows.shape[1])
            out = self._returned[self.plan.sent_rows[group]]
        self._combines.append(self.plan.all_to_alls[group].start_combine(rows, out, self._what("coming from", group)))

    def finish_combine(self) -> Tensor:
        parts = [pending.wait() for pending in self._combines]
        returned = parts[0] if self._returned is None else self._returned
        self._combines, self._returned = [], None
        return self.plan.permuter.collect(returned, self.plan.permutation)
