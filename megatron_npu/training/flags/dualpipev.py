"""Decides whether a launch that asks for DualPipeV can have it."""

import argparse

from megatron_npu.core.runtime.stage_placement import VShapedPlacement
from megatron_npu.errors import ConfigError


def _obstacle(args: argparse.Namespace) -> str | None:
    ranks = args.pipeline_model_parallel_size
    if ranks == 1:
        return "a --pipeline-model-parallel-size above 1"
    if args.virtual_pipeline_model_parallel_size:
        return "its own two stages on each rank, in place of virtual stages"
    if args.num_layers_in_first_pipeline_stage is not None or args.num_layers_in_last_pipeline_stage is not None:
        return (
            f"a --num-layer-list with {2 * ranks} numbers in place of the first and last ranks' counts of layers, "
            "since it puts both ends of the model on one rank"
        )
    try:
        VShapedPlacement(ranks, 2).split_layers(args.num_layers, listed=args.num_layer_list)
    except ConfigError:
        return f"layers that divide into {2 * ranks} stages (see --noop-layers and --num-layer-list)"
    return None


def settle_dualpipev(args: argparse.Namespace) -> None:
    """Afterwards `schedules_method` is set only if that schedule runs, and then each rank has two chunks."""
    if args.schedules_method and (obstacle := _obstacle(args)):
        other = "interleaved 1F1B" if args.virtual_pipeline_model_parallel_size else "1F1B"
        args.notices.append(f"--schedules-method dualpipev runs as {other}, with equal results; it needs {obstacle}")
        args.schedules_method = None
    if args.schedules_method:
        args.virtual_pipeline_model_parallel_size = 2
        if args.microbatch_group_size_per_vp_stage:
            args.notices.append("--microbatch-group-size-per-virtual-pipeline-stage does nothing under DualPipeV")
    elif args.dualpipev_dw_detach:
        args.notices.append("--dualpipev-dw-detach does nothing unless DualPipeV runs")
