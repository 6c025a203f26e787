"""Moving rows to their experts and back by all-to-all, without autograd."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import collectives, device
from megatron_npu.core.collectives import Pending
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permutation, chosen_pairs, most_copies
from megatron_npu.core.transformer.moe.expert_kernel import Batch
from megatron_npu.core.transformer.moe.overlap_groups import (
    default_group_count,
    group_cuts,
    reorder_blocks,
    split_counts,
)
from megatron_npu.core.transformer.moe.placement import ExpertPlacement


@dataclasses.dataclass
class Leg:
    """One all-to-all among the owners, and its mirror image. Only that is asynchronous: shards are near neighbours."""

    placement: ExpertPlacement
    sent: np.ndarray  # [owner, group, expert]
    arriving: np.ndarray  # [shard, source, group, expert]
    device: torch.device

    def __post_init__(self) -> None:
        per_source = self.arriving.sum((2, 3))
        self.send_counts = self.sent.sum((1, 2)).tolist()
        self.receive_counts = per_source[self.placement.shards.rank].tolist()
        self.shard_counts = per_source.sum(1).tolist()

    def _index(self, sizes: np.ndarray) -> Tensor | None:
        index = reorder_blocks(sizes, (2, 3, 0, 1))
        return None if index is None else device.to_device(torch.from_numpy(index), self.device)

    @functools.cached_property
    def _by_expert(self) -> Tensor | None:
        return self._index(self.arriving)

    @functools.cached_property
    def _by_source(self) -> Tensor | None:
        return self._index(self.arriving.transpose(2, 3, 0, 1))

    def start(self, rows: Tensor, what: str) -> Pending:
        return collectives.all_to_all(rows, self.send_counts, self.receive_counts, self.placement.owners, what)

    def finish(self, pending: Pending, what: str) -> Tensor:
        """The rows of this rank's experts, sorted by expert."""
        rows, shards = pending.wait(), self.placement.shards
        if shards.size > 1:  # an uneven all-gather
            copies = torch.cat([rows] * shards.size)
            rows = collectives.all_to_all(copies, [len(rows)] * shards.size, self.shard_counts, shards, what).wait()
        return rows if self._by_expert is None else rows.index_select(0, self._by_expert)

    def start_back(self, rows: Tensor, out: Tensor | None, what: str) -> Pending:
        shards, own = self.placement.shards, sum(self.receive_counts)
        rows = rows if self._by_source is None else rows.index_select(0, self._by_source)
        if shards.size > 1:  # an uneven reduce-scatter
            parts = collectives.all_to_all(rows, self.shard_counts, [own] * shards.size, shards, what).wait()
            rows = parts.unflatten(0, (shards.size, own)).sum(0)
        return collectives.all_to_all(rows, self.receive_counts, self.send_counts, self.placement.owners, what, out)


class ExchangePlan:
    """All that one routing decides, from one exchange of counts and one wait for the device.

    Rows leave in the order (group, owner, expert, token), so that each group is one message to each owner.
    Their probs are small, and go in one message for all groups. `groups` None picks a count from the message size.
    `npu_kernel` has Ascend's kernels copy and sum the rows.
    """

    def __init__(
        self,
        routing_map: Tensor,
        placement: ExpertPlacement,
        groups: int | None,
        row_bytes: int,
        name: str,
        *,
        npu_kernel: bool = False,
    ) -> None:
        self.name, place = name, routing_map.device
        sent, arriving, most_rows, copies = self._exchange_counts(routing_map, placement, npu_kernel)
        groups = groups or default_group_count(most_rows * row_bytes // placement.owners.size)
        cuts = group_cuts(sent.shape[1], groups)
        sent, arriving = split_counts(sent, cuts), split_counts(arriving, cuts)

        self.probs_leg = Leg(placement, sent, arriving, place)
        self.legs = [self.probs_leg]
        if groups > 1:
            self.legs = [Leg(placement, sent[:, [g]], arriving[:, :, [g]], place) for g in range(groups)]
        self.sent_rows = _consecutive(sent.sum((0, 2)).tolist())
        self.arrived_rows = _consecutive(arriving.sum((0, 1, 3)).tolist())
        self.batches = []
        for counts, (low, high) in zip(arriving.sum((0, 1)).tolist(), itertools.pairwise(cuts), strict=True):
            experts = slice(math.floor(low), math.ceil(high))
            self.batches.append(Batch(experts, RowGroups(counts[experts], place)))

        tokens, experts_of_rows = chosen_pairs(routing_map, self.sent_rows[-1].stop)
        self.probs_index = tokens * routing_map.shape[1] + experts_of_rows
        if (by_group := reorder_blocks(sent, (1, 0, 2))) is not None:
            tokens = tokens.index_select(0, device.to_device(torch.from_numpy(by_group), place))
        self.permutation = Permutation.build(tokens, routing_map, npu_kernel=npu_kernel, most_copies=copies)

    def outgoing(self, tokens: Tensor) -> Iterator[Tensor]:
        """The rows of each group in turn."""
        return self.permutation.spread_in_parts(tokens, self.sent_rows)

    def _exchange_counts(
        self, routing_map: Tensor, placement: ExpertPlacement, counts_copies: bool
    ) -> tuple[np.ndarray, np.ndarray, int, int]:
        """Rows to send [owner, expert], rows to come [shard, source, expert], and the most that any rank sends.

        Last, if asked for, the most that one of our tokens has.
        """
        owners, shards = placement.owners.size, placement.shards.size
        counts = routing_map.sum(0).view(owners, -1)
        message = torch.cat([counts, counts.sum().expand(owners, 1)], 1).unsqueeze(1).repeat(1, shards, 1).flatten(0, 1)
        one_each = [1] * placement.everyone.size
        what = f"the token counts of {self.name}"
        answer = collectives.all_to_all(message, one_each, one_each, placement.everyone, what).wait()
        copies = most_copies(routing_map) if counts_copies else counts.new_zeros(1)
        known = np.array(torch.cat([message.flatten(), answer.flatten(), copies]).tolist())
        ours, theirs = known[:-1].reshape(2, owners, shards, -1)
        return ours[:, 0, :-1], theirs[..., :-1].swapaxes(0, 1), int(theirs[..., -1].max()), int(known[-1])


def _consecutive(sizes: list[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


class Shuttle:
    """Takes one tensor's rows to the experts, group by group, and sums what comes back into tokens."""

    def __init__(self, plan: ExchangePlan, cargo: str) -> None:
        self.plan, self.cargo = plan, cargo
        self._outbound: dict[int, Pending] = {}
        self._inbound: list[Pending] = []
        self._returned: Tensor | None = None

    def _what(self, direction: str, group: int) -> str:
        return f"{self.cargo} {direction} the experts of {self.plan.name} (part {group + 1} of {len(self.plan.legs)})"

    def send(self, group: int, rows: Tensor) -> None:
        self._outbound[group] = self.plan.legs[group].start(rows, self._what("going to", group))

    def receive(self, group: int) -> Tensor:
        return self.plan.legs[group].finish(self._outbound.pop(group), self._what("going to", group))

    def send_back(self, group: int, rows: Tensor) -> None:
        out = None
        if len(self.plan.legs) > 1:
            if self._returned is None:
                self._returned = rows.new_empty(self.plan.sent_rows[-1].stop, rows.shape[1])
            out = self._returned[self.plan.sent_rows[group]]
        self._inbound.append(self.plan.legs[group].start_back(rows, out, self._what("coming from", group)))

    def collect(self) -> Tensor:
        parts = [pending.wait() for pending in self._inbound]
        returned = parts[0] if self._returned is None else self._returned
        self._inbound, self._returned = [], None
        return self.plan.permutation.collect(returned)
