"""Which layers each pipeline stage holds. Chunk c of pipeline rank r is stage c * PP + r."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_npu.core import parallel_state
from megatron_npu.errors import ConfigError

if TYPE_CHECKING:
    from megatron_npu.core.transformer.transformer_config import TransformerConfig

_ENDS = "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers"


def _layers_per_rank(config: "TransformerConfig", ranks: int) -> list[int]:
    first, last = config.num_layers_in_first_pipeline_stage, config.num_layers_in_last_pipeline_stage
    if (listed := config.features.num_layer_list) is not None:
        if first is not None or last is not None:
            raise ConfigError(f"--num-layer-list cannot be combined with {_ENDS}; drop one of them")
        if ranks == 1 or len(listed) != ranks or sum(listed) != config.num_layers:
            raise ConfigError(
                f"--num-layer-list {','.join(map(str, listed))} does not fit {config.num_layers} layers on {ranks} "
                "pipeline ranks; with 2 or more ranks, give one number for each, adding up to --num-layers"
            )
        return list(listed)
    head, tail = ([] if count is None else [count] for count in (first, last))
    others, left = ranks - len(head + tail), config.num_layers - sum(head + tail)
    if head + tail and (ranks == 1 or left < 0 or (left % others if others else left)):
        raise ConfigError(
            f"{_ENDS} leave {left} layers for {max(others, 0)} other pipeline ranks; "
            "with 2 or more ranks, leave a number that divides evenly"
        )
    if others and left % others:
        raise ConfigError(
            f"--num-layers {left} is not divisible by --pipeline-model-parallel-size {ranks}; "
            "change one of them, fill up with --noop-layers, or give --num-layer-list"
        )
    return head + [left // max(others, 1)] * others + tail


def layers_per_stage(config: "TransformerConfig", ranks: int, chunks: int) -> list[int]:
    counts = _layers_per_rank(config, ranks)
    if chunks > 1 and config.features.num_layer_list is not None:
        raise ConfigError("--num-layer-list cannot be combined with virtual stages; use --noop-layers instead")
    if chunks > 1 and (ranks == 1 or any(count % chunks for count in counts)):
        raise ConfigError(
            f"the pipeline ranks hold {counts} layers, which cannot be cut into {chunks} virtual stages each; "
            "with 2 or more ranks, give each a multiple of that"
        )
    return [count // chunks for count in counts] * chunks


def stage_problems(config: "TransformerConfig") -> Iterator[str]:
    if beyond := [index for index in config.features.noop_layers or () if not 0 <= index < config.num_layers]:
        yield f"--noop-layers has {beyond[0]}; layers count from 0 to {config.num_layers - 1}"
    try:
        layers_per_stage(config, config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size or 1)
    except ConfigError as error:
        yield from error.problems


def stage_layers(config: "TransformerConfig") -> range:
    """The global indices, from 0, of the chunk that is being built."""
    pipeline = config.group("pp")
    counts = layers_per_stage(
        config, pipeline.size, parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
    )
    stage = (parallel_state.get_virtual_pipeline_model_parallel_rank() or 0) * pipeline.size + pipeline.rank
    return range(sum(counts[:stage]), sum(counts[: stage + 1]))


def get_transformer_layer_offset(config: "TransformerConfig") -> int:
    return stage_layers(config).start
