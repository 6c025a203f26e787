"""Which layers the model chunk that is being built holds."""

from megatron_npu.core import parallel_state
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def stage_layers(config: TransformerConfig) -> range:
    """Their indices in the whole model, from 0."""
    config.group("pp")  # refuses a config that was made for another pipeline size
    return config.layers_by_stage(parallel_state.get_stage_placement())[parallel_state.get_current_stage()]


def get_transformer_layer_offset(config: TransformerConfig) -> int:
    return stage_layers(config).start
