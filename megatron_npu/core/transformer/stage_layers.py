"""Which layers the model chunk being built holds."""

from megatron_npu.core import parallel_state
from megatron_npu.core.topology import divisibility_problems
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import raise_config_problems


def stage_layers(config: TransformerConfig) -> range:
    """Global indices, from 0. Chunk c of pipeline rank r is stage c * PP + r."""
    pipeline = config.group("pp")
    stages = pipeline.size * (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)
    stage = (parallel_state.get_virtual_pipeline_model_parallel_rank() or 0) * pipeline.size + pipeline.rank
    raise_config_problems(divisibility_problems("--num-layers", config.num_layers, "the pipeline stages,", stages))
    count = config.num_layers // stages
    return range(stage * count, (stage + 1) * count)


def get_transformer_layer_offset(config: TransformerConfig) -> int:
    return stage_layers(config).start
