"""A rough time for a step, by what it is spent on. It serves only to rank layouts."""

import functools
from collections.abc import Sequence

from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.tools.plan.stages import Stage, bubble

ARITHMETIC, BUBBLE = "arithmetic", "bubble"
# Round figures for one accelerator. Only their ratios matter.
_FLOPS, _BYTES_WITHIN_NODE, _BYTES_BETWEEN_NODES = 150e12, 100e9, 20e9
_GROUP_AXES = {"dp": "dp-cp", "embedding": "pp"}
_ONCE_A_STEP = ("dp", "edp", "embedding")  # no other stage waits for these


@functools.cache
def crosses_nodes(layout: Topology, group: str, node_size: int) -> bool:
    return layout.groups(_GROUP_AXES.get(group, group))[0][-1] >= node_size


def _stage_seconds(stage: Stage, layout: Topology, schedule: Schedule, node_size: int) -> dict[str, float]:
    parts = {ARITHMETIC: stage.flops / _FLOPS}
    for group, size in stage.sent.items():
        if size:
            is_far = crosses_nodes(layout, group, node_size)
            parts[group] = size / (_BYTES_BETWEEN_NODES if is_far else _BYTES_WITHIN_NODE)
    busy, idle_share = sum(seconds for part, seconds in parts.items() if part not in _ONCE_A_STEP), bubble(schedule)
    return parts | {BUBBLE: busy * idle_share / (1 - idle_share)}


def seconds_per_sample(
    stages: Sequence[Stage], layout: Topology, schedule: Schedule, node_size: int
) -> dict[str, float]:
    """Of the slowest stage, as if no transfer overlapped: arithmetic, the bubble, and the traffic of each group."""
    slowest = max(
        (_stage_seconds(stage, layout, schedule, node_size) for stage in stages), key=lambda s: sum(s.values())
    )
    return {part: seconds / (schedule.microbatches * layout.dp) for part, seconds in slowest.items()}
