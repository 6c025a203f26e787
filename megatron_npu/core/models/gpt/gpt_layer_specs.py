"""The specs of the standard layer: dense or MoE, with plain or latent attention."""

from typing import cast

from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.mlp import MLP, MLPSubmodules
from megatron_npu.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron_npu.core.transformer.multi_latent_attention import (
    DownProjection,
    MLASelfAttention,
    MLASelfAttentionSubmodules,
)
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
    """There is one family of layers, so `use_te` and `moe_use_legacy_grouped_gemm` choose nothing."""
    if fp8 is not None:
        raise ConfigError("fp8 is not supported; use bf16")
    if num_experts is None:
        return ModuleSpec(MLP, submodules=MLPSubmodules(ColumnParallelLinear, RowParallelLinear))
    return ModuleSpec(MoELayer, submodules=MoESubmodules.standard(bool(moe_grouped_gemm)))


def _attention_spec(is_normed: bool, is_latent: bool) -> ModuleSpec:
    norm, params = Norm if is_normed else IdentityOp, {"attn_mask_type": AttnMaskType.causal}
    if not is_latent:
        parts = SelfAttentionSubmodules(ColumnParallelLinear, DotProductAttention, RowParallelLinear, norm, norm)
        return ModuleSpec(SelfAttention, params, parts)
    latent_parts = MLASelfAttentionSubmodules(
        linear_q_proj=ColumnParallelLinear,
        linear_q_down_proj=DownProjection,
        linear_q_up_proj=ColumnParallelLinear,
        linear_kv_down_proj=DownProjection,
        linear_kv_up_proj=ColumnParallelLinear,
        core_attention=DotProductAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=norm,
        kv_layernorm=norm,
    )
    return ModuleSpec(MLASelfAttention, params, latent_parts)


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
    if qk_l2_norm:
        raise ConfigError("qk_l2_norm is not supported; use qk_layernorm")
    parts = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=_attention_spec(bool(qk_layernorm), bool(multi_latent_attention)),
        pre_mlp_layernorm=Norm,
        mlp=get_mlp_module_spec(False, num_experts, moe_grouped_gemm, fp8),
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def get_gpt_layer_with_transformer_engine_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    qk_layernorm: bool | None = False,
    multi_latent_attention: bool | None = False,
    fp8: str | None = None,
    moe_use_legacy_grouped_gemm: bool | None = False,
    qk_l2_norm: bool | None = False,
) -> ModuleSpec:
    """Our one layer, for programs that ask for Transformer Engine's. Its norms are modules of their own."""
    return get_gpt_layer_local_spec(
        num_experts, moe_grouped_gemm, qk_layernorm, multi_latent_attention, fp8, qk_l2_norm=qk_l2_norm
    )


def _layer_spec(config: TransformerConfig, index: int, qk_l2_norm: bool | None = False) -> ModuleSpec:
    # A no-op layer's spec is never built, but MTP takes the stage's last one for the kind of the model's last layer.
    experts = (
        config.num_moe_experts if config.is_moe_layer(config.num_layers if config.is_noop(index) else index) else None
    )
    return get_gpt_layer_local_spec(
        experts, config.moe_grouped_gemm, config.qk_layernorm, config.multi_latent_attention, qk_l2_norm=qk_l2_norm
    )


def get_gpt_decoder_block_spec(
    config: TransformerConfig,
    use_transformer_engine: bool = False,
    normalization: str | None = None,
    qk_l2_norm: bool | None = False,
) -> TransformerBlockSubmodules:
    """This stage's layers, each dense or MoE as `moe_layer_freq` and `first_k_dense_replace` say."""
    return TransformerBlockSubmodules([_layer_spec(config, index, qk_l2_norm) for index in stage_layers(config)], Norm)


def get_gpt_mtp_block_spec(
    config: TransformerConfig, spec: TransformerBlockSubmodules | ModuleSpec, use_transformer_engine: bool = False
) -> MultiTokenPredictionBlockSubmodules | None:
    """Layers like the last one of the decoder's `spec`. None on a stage that has no MTP."""
    if not (count := get_mtp_num_layers_to_build(config)):
        return None
    block = spec.submodules if isinstance(spec, ModuleSpec) else spec
    layers = block.layer_specs if isinstance(block, TransformerBlockSubmodules) else [cast(ModuleSpec, spec)]
    last = layers[-1] if layers else _layer_spec(config, config.num_layers)
    return MultiTokenPredictionBlockSubmodules([get_mtp_layer_spec(last)] * count)
