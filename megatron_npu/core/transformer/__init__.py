"""The layers of a transformer, and their config."""

from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.spec_utils import ModuleSpec, build_module
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron_npu.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

__all__ = [
    "MLATransformerConfig",
    "MegatronModule",
    "ModuleSpec",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "build_module",
]
