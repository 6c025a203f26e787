"""The kinds of process group in a Megatron layout, and the traffic of each. Nothing here starts a process group."""

import dataclasses

from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.communicators import Communicator, Traffic, share
from megatron_npu.core.runtime.stage_placement import StagePlacement
from megatron_npu.core.runtime.topology import Topology

# The lanes that a group may share. The shared experts' TP transfers overlap the token exchange, and gradient transfers
# overlap both.
_WITHIN_PASSES = ("tensor", "experts")  # for blocking transfers while gradients or weights may be in flight
_BETWEEN_PASSES = ("tensor", "experts", "gradients")  # for blocking transfers while nothing else is in flight
_LINK = "link-"


@dataclasses.dataclass(frozen=True)
class GroupOptions:
    """Which transfers a program overlaps, and its buffer sizes. The defaults are safe for any program."""

    hccl_group_buffer: str | None = None  # the value of --hccl-group-buffer
    overlaps_data_parallel: bool = True  # gradients or weights travel during the passes
    expert_tp_ep_carries_tokens: bool = True  # False if the expert-TP x EP group carries only token counts
    pairs_passes: bool = False  # attention's transfers must not queue behind the other pass's all-to-all

    def traffic(self) -> dict[str, Traffic]:
        replicas = Traffic(("gradients",) if self.overlaps_data_parallel else _WITHIN_PASSES)
        context = ("tensor",) if self.pairs_passes else _WITHIN_PASSES
        return {
            "tp": Traffic(("tensor",)),
            "etp": Traffic(("tensor",)),
            "ep": Traffic(("experts",)),
            "etp-ep": Traffic(("experts",), is_small=not self.expert_tp_ep_carries_tokens),
            "cp": Traffic(context),
            "tp-cp": Traffic(context, is_small=True),
            "dp-cp": replicas,
            "edp": replicas,
            "dp": replicas._replace(is_small=True),
            "embedding": Traffic(_BETWEEN_PASSES),
            **dict.fromkeys(("tp-pp", "tp-dp", "tp-dp-cp", "etp-ep-pp"), Traffic(_BETWEEN_PASSES, is_small=True)),
            # It has its own lane, because a user's schedule may leave sends pending in this group.
            "pp": Traffic(("pipeline",), is_small=True),
        }


def link_name(direction: str, index: int) -> str:
    return f"{_LINK}{index}-{direction}"


def is_link(communicator: Communicator) -> bool:
    return communicator.lane.startswith(_LINK)


def communicators_of(
    topology: Topology, options: GroupOptions, placement: StagePlacement | None = None
) -> dict[str, Communicator]:
    """The communicator of each kind of group, such as "tp" or "dp-cp", and of each link between pipeline ranks."""
    traffic, ends = options.traffic(), (placement or StagePlacement(topology.pp)).end_ranks
    members = {kind: topology.groups(kind) for kind in traffic if kind != "embedding"}
    members["embedding"] = [sorted({pipeline[end] for end in ends}) for pipeline in members["pp"]]
    # Neighbours on the ring get a communicator for each direction, so that each has one sender and one receiver.
    for index in range(topology.pp if topology.pp > 1 else 0):
        for name in (link_name(direction, index) for direction in ("forward", "backward")):
            members[name] = [sorted((ranks[index], ranks[(index + 1) % topology.pp])) for ranks in members["pp"]]
            traffic[name] = Traffic((name,))
    return share(members, traffic, hccl.buffer_sizes(options.hccl_group_buffer))
