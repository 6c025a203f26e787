"""Which groups share a communicator, and how large its buffer is. Each communicator in use costs device memory.

The transfers of one communicator run one after another, and all members must start them in the same order. Each kind of
traffic therefore belongs to a *lane*, and transfers in different lanes may be in flight together. Groups with the same
ranks share a communicator only within a lane.
"""

import dataclasses
import weakref
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.runtime import hccl, job

Members = tuple[tuple[int, ...], ...]  # the ranks of each group of one kind


class Traffic(NamedTuple):
    """What a kind of group carries."""

    lanes: tuple[str, ...]  # it takes the first lane that has a group of its ranks, or else the first
    is_small: bool = False  # only counts, losses and the like


@dataclasses.dataclass(frozen=True)
class Communicator:
    lane: str
    members: Members
    megabytes: int | None  # of HCCL's buffer; None leaves it to HCCL_BUFFSIZE
    name: str = dataclasses.field(default="", compare=False)


Handles = dict[tuple[Communicator, timedelta], dist.ProcessGroup | None]  # by timeout too
# Keyed by job. They outlive a layout, so that its models keep working and a new layout opens no duplicate sockets.
_handles: weakref.WeakKeyDictionary[dist.ProcessGroup, Handles] = weakref.WeakKeyDictionary()


def share(
    members: Mapping[str, list[list[int]]], traffic: Mapping[str, Traffic], sizes: Mapping[str, int]
) -> dict[str, Communicator]:
    """The communicator of each kind of group. `sizes` holds the buffers that the user has chosen. Not collective."""
    sharers: dict[tuple[str, Members], list[str]] = {}
    for kind in sorted(members, key=lambda kind: len(traffic[kind].lanes)):  # those with no choice open the lanes
        rows = tuple(sorted(map(tuple, members[kind])))
        lanes = traffic[kind].lanes if len(rows[0]) > 1 else ("",)
        lane = next((lane for lane in lanes if (lane, rows) in sharers), lanes[0])
        sharers.setdefault((lane, rows), []).append(kind)
    chosen: dict[str, Communicator] = {}
    for (lane, rows), kinds in sharers.items():
        large = [kind for kind in kinds if not traffic[kind].is_small]
        size = max((sizes[kind] for kind in kinds if kind in sizes), default=None)
        if size is None and not large:
            size = hccl.small_buffer()
        elif size is not None and large and sizes.keys().isdisjoint(large):
            size = max(size, hccl.default_buffer())  # a size meant for small messages must not slow the large ones
        chosen |= dict.fromkeys(kinds, Communicator(lane, rows, size, (large or kinds)[0]))
    return chosen


def uses_hccl() -> bool:
    return "hccl" in dist.get_backend_config()


def opened() -> Handles:
    """The process groups that this rank has opened. If one is removed, every rank must remove it."""
    assert dist.group.WORLD is not None
    return _handles.setdefault(dist.group.WORLD, {})


def own_group(communicator: Communicator, timeout: timedelta) -> dist.ProcessGroup | None:
    """This rank's process group, or None if it is in none. All ranks must call this, as `new_group` requires."""
    if is_hccl := uses_hccl():
        hccl.raise_timeouts(timeout)
    key = communicator if is_hccl else dataclasses.replace(communicator, megabytes=None), timeout
    if key not in (handles := opened()):
        own = None
        with job.rendezvous_timeout(f"the other ranks to create the {communicator.name} groups", timeout):
            for ranks in communicator.members:
                options = device.hccl_options(communicator.megabytes) if is_hccl else None  # each group writes to it
                group = dist.new_group(ranks, timeout, pg_options=options, group_desc=communicator.name)
                own = group if dist.get_rank() in ranks else own
        handles[key] = own
    return handles[key]
