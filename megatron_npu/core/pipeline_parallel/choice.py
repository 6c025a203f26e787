"""Which schedule runs a config's stages."""

from typing import Any

from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.stage_placement import StagePlacement, VShapedPlacement


def schedule_for(placement: StagePlacement, config: Any, microbatches: int, forward_only: bool = False) -> Schedule:
    """`config` may be a bare ModelParallelConfig, which has no features."""
    ranks, chunks = placement.ranks, placement.chunks
    options = forward_only, config.variable_seq_lengths, getattr(config, "pairs_passes", False)
    if isinstance(placement, VShapedPlacement):
        splits = hasattr(config, "features") and config.features.dualpipev_dw_detach
        return DualPipeV(ranks, microbatches, chunks, None, *options, splits)
    group_size = config.microbatch_group_size_per_vp_stage if chunks > 1 else None
    return Schedule(ranks, microbatches, chunks, group_size, *options)
