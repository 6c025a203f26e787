"""Megatron's functions that make the specs of GPT layers."""

from typing import cast

from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.mixers import attention_spec
from megatron_npu.core.models.mlps import mlp_spec
from megatron_npu.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec,
    get_mtp_num_layers_to_build,
)
from megatron_npu.core.transformer.norm import Norm
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.stage_layers import stage_layers
from megatron_npu.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron_npu.errors import ConfigError


def get_mlp_module_spec(
    use_te: bool | None = True,
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    fp8: str | None = None,
    moe_use_legacy_grouped_gemm: bool | None = False,
) -> ModuleSpec:
    """`use_te` and `moe_use_legacy_grouped_gemm` have no effect: either way, our own layers are built.

    `fp8` has no effect either. As in Megatron, the config's field of that name decides.
    """
    return mlp_spec(num_experts is not None, bool(moe_grouped_gemm))


def _layer_spec(mixer: ModuleSpec, mlp: ModuleSpec, qk_l2_norm: bool | None) -> ModuleSpec:
    if qk_l2_norm:
        raise ConfigError("qk_l2_norm is not supported; use qk_layernorm")
    parts = TransformerLayerSubmodules(input_layernorm=Norm, self_attention=mixer, pre_mlp_layernorm=Norm, mlp=mlp)
    return ModuleSpec(TransformerLayer, submodules=parts)


def get_gpt_layer_local_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    qk_layernorm: bool | None = False,
    multi_latent_attention: bool | None = False,
    fp8: str | None = None,
    moe_use_legacy_grouped_gemm: bool | None = False,
    normalization: str | None = None,
    qk_l2_norm: bool | None = False,
) -> ModuleSpec:
    """One spec for every layer. As in Megatron, the kind of norm that is built is the config's."""
    attention = attention_spec(bool(qk_layernorm), bool(multi_latent_attention))
    return _layer_spec(attention, get_mlp_module_spec(False, num_experts, moe_grouped_gemm, fp8), qk_l2_norm)


def get_gpt_layer_with_transformer_engine_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    qk_layernorm: bool | None = False,
    multi_latent_attention: bool | None = False,
    fp8: str | None = None,
    moe_use_legacy_grouped_gemm: bool | None = False,
    qk_l2_norm: bool | None = False,
) -> ModuleSpec:
    """Our standard layer, for programs that ask for Transformer Engine's. Its norms are modules of their own."""
    return get_gpt_layer_local_spec(
        num_experts, moe_grouped_gemm, qk_layernorm, multi_latent_attention, fp8, qk_l2_norm=qk_l2_norm
    )


def _spec_of(kind: LayerKind, config: TransformerConfig, qk_l2_norm: bool | None = False) -> ModuleSpec:
    return kind.mlp.layer_spec(_layer_spec(kind.mixer.spec(config), kind.mlp.spec(config), qk_l2_norm), config)


def get_gpt_decoder_block_spec(
    config: TransformerConfig,
    use_transformer_engine: bool = False,
    normalization: str | None = None,
    qk_l2_norm: bool | None = False,
) -> TransformerBlockSubmodules:
    """This stage's layers, each with the blocks that the config's `Architecture` gives it."""
    model = Architecture.of(config)
    # A no-op layer's spec is never built, but MTP copies the stage's last spec.
    kinds = (model.layer_at(index) or model.mtp_layer for index in stage_layers(config))
    return TransformerBlockSubmodules([_spec_of(kind, config, qk_l2_norm) for kind in kinds], Norm)


def get_gpt_mtp_block_spec(
    config: TransformerConfig, spec: TransformerBlockSubmodules | ModuleSpec, use_transformer_engine: bool = False
) -> MultiTokenPredictionBlockSubmodules | None:
    """Layers like the last one of the decoder's `spec`. None on a stage that has no MTP."""
    if not (count := get_mtp_num_layers_to_build(config)):
        return None
    block = spec.submodules if isinstance(spec, ModuleSpec) else spec
    layers = block.layer_specs if isinstance(block, TransformerBlockSubmodules) else [cast(ModuleSpec, spec)]
    last = layers[-1] if layers else _spec_of(Architecture.of(config).mtp_layer, config)
    return MultiTokenPredictionBlockSubmodules([get_mtp_layer_spec(last)] * count)
