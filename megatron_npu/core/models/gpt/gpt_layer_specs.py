"""The specs of the standard layer, dense or MoE."""

from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.mlp import MLP, MLPSubmodules
from megatron_npu.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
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


def get_gpt_layer_local_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    qk_layernorm: bool | None = False,
    multi_latent_attention: bool | None = False,
    fp8: str | None = None,
    moe_use_legacy_grouped_gemm: bool | None = False,
    normalization: str | None = None,
) -> ModuleSpec:
    """One spec for every layer. As in Megatron, the kind of norm that is built is the config's."""
    if multi_latent_attention:
        raise ConfigError("multi-latent attention is not supported; use grouped-query attention")
    head_norm = Norm if qk_layernorm else IdentityOp
    attention = SelfAttentionSubmodules(
        ColumnParallelLinear, DotProductAttention, RowParallelLinear, head_norm, head_norm
    )
    parts = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        pre_mlp_layernorm=Norm,
        mlp=get_mlp_module_spec(False, num_experts, moe_grouped_gemm, fp8),
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def get_gpt_decoder_block_spec(
    config: TransformerConfig, use_transformer_engine: bool = False, normalization: str | None = None
) -> TransformerBlockSubmodules:
    """This stage's layers, each dense or MoE as `moe_layer_freq` and `first_k_dense_replace` say."""
    experts = [config.num_moe_experts if config.is_moe_layer(index) else None for index in stage_layers(config)]
    layers = [get_gpt_layer_local_spec(count, config.moe_grouped_gemm, config.qk_layernorm) for count in experts]
    return TransformerBlockSubmodules(layers, Norm)
