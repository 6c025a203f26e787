"""Which schedule runs a config's stages."""

from typing import Any

from megatron_npu.core.features import features_of
from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.stage_placement import StagePlacement, VShapedPlacement


def schedule_for(placement: StagePlacement, config: Any, microbatches: int, forward_only: bool = False) -> Schedule:
    ranks, chunks = placement.ranks, placement.chunks
    options = forward_only, config.variable_seq_lengths, getattr(config, "pairs_passes", False)
    if isinstance(placement, VShapedPlacement):
        return DualPipeV(ranks, microbatches, chunks, None, *options, features_of(config).dualpipev_dw_detach)
    group_size = config.microbatch_group_size_per_vp_stage if chunks > 1 else None
    return Schedule(ranks, microbatches, chunks, group_size, *options)
