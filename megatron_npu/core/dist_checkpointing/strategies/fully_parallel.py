"""Strategies that spread the reading and writing of replicated shards over the ranks that hold them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.boxes import ShardView
from megatron_npu.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)
from megatron_npu.core.runtime import collectives

Identity = TypeVar("Identity", bound=Hashable)


class FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy):
    """The replicas within `parallelization_group` (default: all ranks) share the writing. No tensor is sent.

    `do_cache_distribution` is a hint that changes nothing: the work is divided afresh on each save.
    """

    def __init__(
        self,
        strategy: TorchDistSaveShardedStrategy,
        parallelization_group: dist.ProcessGroup | None = None,
        do_cache_distribution: bool = False,
    ) -> None:
        self.base_strategy = strategy
        self.parallelization_group = parallelization_group

    def choose_writes(self, boxes: list[ShardView]) -> list[ShardView]:
        held, chosen = {box.identity: box for box in boxes}, self.base_strategy.choose_writes(boxes)
        offer = list(held), [(box.identity, box.data.nbytes) for box in chosen]
        own = ranks.decide_on_first(
            "share the writing of a checkpoint", offer, _assign_writes, self.parallelization_group
        )
        return [held[identity] for identity in own]


class FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy):
    """One rank reads each shard that the whole `parallelization_group` (default: all ranks) holds, and broadcasts it.

    `do_cache_distribution` and `exchange_algo` are hints that change nothing.
    """

    def __init__(
        self,
        strategy: TorchDistLoadShardedStrategy,
        parallelization_group: dist.ProcessGroup | None = None,
        do_cache_distribution: bool = False,
        exchange_algo: str = "broadcast",
    ) -> None:
        self.base_strategy = strategy
        self.parallelization_group = parallelization_group

    def choose_reads(self, boxes: list[ShardView]) -> tuple[list[ShardView], Callable[[], None]]:
        group = self.parallelization_group
        boxes, share_base = self.base_strategy.choose_reads(boxes)
        if ranks.is_alone():
            return boxes, share_base
        carried, me = ranks.device_types(group), ranks.rank(group)
        held = {box.identity: box for box in boxes if box.data.device.type in carried}
        sizes = {identity: box.data.nbytes for identity, box in held.items()}
        readers = ranks.decide_on_first("share the reading of a checkpoint", sizes, _assign_reads, group)
        received = {id(held[identity]) for identity, reader in readers if reader != me}

        def share() -> None:
            for identity, reader in readers:
                data = held[identity].data
                buffer = data if data.is_contiguous() else data.contiguous()
                # As bytes, since not every backend carries every dtype.
                as_bytes = buffer.as_strided((buffer.numel(),), (1,)).view(torch.uint8)
                with collectives.naming_lost_peers("a tensor of the checkpoint that another rank has read"):
                    dist.broadcast(as_bytes, group=group, group_src=reader)
                if reader != me and buffer is not data:
                    data.copy_(buffer)
            share_base()

        return [box for box in boxes if id(box) not in received], share


def _assign_writes(offers: list[tuple[list[Identity], list[tuple[Identity, int]]]]) -> list[list[Identity]]:
    """The boxes that each member writes, given those that it holds and those that it would write without help."""
    holders: dict[Identity, list[int]] = {}
    for member, (identities, _) in enumerate(offers):
        for identity in identities:
            holders.setdefault(identity, []).append(member)
    shares: list[list[Identity]] = [[] for _ in offers]
    # A box with two main replicas is written twice, so that the check of coverage still finds the mistake.
    for identity, member in _divide([job for _, jobs in offers for job in jobs], holders):
        shares[member].append(identity)
    return shares


def _assign_reads(offers: list[dict[tuple, int]]) -> list[list[tuple[tuple, int]]]:
    """From the sizes of each member's boxes, the reader of each box that all of them hold."""
    shared = sorted(set.intersection(*map(set, offers))) if len(offers) > 1 else []
    jobs = [(identity, offers[0][identity]) for identity in shared]
    return [_divide(jobs, dict.fromkeys(shared, range(len(offers))))] * len(offers)


def _divide(jobs: list[tuple[Identity, int]], holders: Mapping[Identity, Sequence[int]]) -> list[tuple[Identity, int]]:
    """Give each (box, bytes) to its least busy holder. Boxes with few holders go first, and then the largest."""
    busy: Counter[int] = Counter()
    assigned = []
    for identity, size in sorted(jobs, key=lambda job: (len(holders[job[0]]), -job[1])):
        member = min(holders[identity], key=busy.__getitem__)
        busy[member] += size
        assigned.append((identity, member))
    return assigned
