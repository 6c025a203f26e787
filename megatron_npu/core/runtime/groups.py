"""The kinds of process group in a layout of Megatron's, and what each carries. Nothing here needs a process."""

import dataclasses

from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.communicators import Communicator, Traffic, share
from megatron_npu.core.runtime.stage_placement import StagePlacement
from megatron_npu.core.runtime.topology import Topology

# Tensor-parallel transfers (of the shared experts) run beside the experts' exchange, and gradients beside both.
_WITHIN_PASSES = ("tensor", "experts")  # waited for at once, though gradients or weights may be in flight
_BETWEEN_PASSES = ("tensor", "experts", "gradients")  # waited for at once, with nothing else in flight
_LINK = "link-"


@dataclasses.dataclass(frozen=True)
class GroupOptions:
    """What a program knows about its traffic. The defaults are safe for any."""

    hccl_group_buffer: str | None = None  # as the flag
    overlaps_data_parallel: bool = True  # gradients or weights travel during the passes
    expert_tp_ep_carries_tokens: bool = True  # the group of expert-TP x EP; or else it carries only their counts
    pairs_passes: bool = False  # attention runs while the other pass's rows travel, and should not queue behind them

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
            # A schedule of the user's may leave sends waiting in it.
            "pp": Traffic(("pipeline",), is_small=True),
        }


def link_name(direction: str, index: int) -> str:
    return f"{_LINK}{index}-{direction}"


def is_link(communicator: Communicator) -> bool:
    return communicator.lane.startswith(_LINK)


def communicators_of(
    topology: Topology, options: GroupOptions, placement: StagePlacement | None = None
) -> dict[str, Communicator]:
    """By kind of group, such as "tp" or "dp-cp", and by the name of each link of the pipeline."""
    traffic, ends = options.traffic(), (placement or StagePlacement(topology.pp)).end_ranks
    members = {kind: topology.groups(kind) for kind in traffic if kind != "embedding"}
    members["embedding"] = [sorted({pipeline[end] for end in ends}) for pipeline in members["pp"]]
    # Neighbours on the ring get a communicator for each direction, so that each has one sender and one receiver.
    for index in range(topology.pp if topology.pp > 1 else 0):
        for name in (link_name(direction, index) for direction in ("forward", "backward")):
            members[name] = [sorted((ranks[index], ranks[(index + 1) % topology.pp])) for ranks in members["pp"]]
            traffic[name] = Traffic((name,))
    return share(members, traffic, hccl.buffer_sizes(options.hccl_group_buffer))
