"""Attention as kinds of block. A mixer is the block of a layer that mixes a sequence's tokens."""

import dataclasses
from types import SimpleNamespace

from megatron_npu.core.models.block_kind import BlockKind, from_options
from megatron_npu.core.models.cost import Cost, OpCosts
from megatron_npu.core.models.delta_net import DeltaNet
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron_npu.core.transformer.delta_net_options import is_delta_net_layer
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.layer_options import window_of
from megatron_npu.core.transformer.multi_latent_attention import (
    DownProjection,
    MLASelfAttention,
    MLASelfAttentionSubmodules,
)
from megatron_npu.core.transformer.norm import Norm
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def attention_spec(is_normed: bool, is_latent: bool) -> ModuleSpec:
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


def visible_share(seq_length: int, window: int | None) -> float:
    """The part of the causal triangle that lies within a window."""
    return 1.0 if window is None or window >= seq_length else 1 - (1 - window / seq_length) ** 2


@dataclasses.dataclass(frozen=True)
class _Heads(BlockKind):
    multi_latent_attention: bool
    num_attention_heads: int
    qk_layernorm: bool
    add_bias_linear: bool

    def spec(self, config: TransformerConfig) -> ModuleSpec:
        return attention_spec(self.qk_layernorm, self.multi_latent_attention)


@dataclasses.dataclass(frozen=True)
class Attention(_Heads):
    """Multi-head or grouped-query attention."""

    num_query_groups: int
    kv_channels: int
    add_qkv_bias: bool
    sliding_window: int | None
    softmax_type: str
    attention_output_gate: bool
    query_pre_attn_scalar: int | None  # None if it is the width of a head
    attn_logit_softcapping: float | None
    qk_norm_over_all_heads: bool
    rotary_interleaved: bool

    @property
    def has_sinks(self) -> bool:
        return self.softmax_type == "learnable"

    @property
    def gated_query_width(self) -> int:
        """The rows of the queries' projection, with those of any gates."""
        return self.query_width * (1 + self.attention_output_gate)

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.kv_channels

    @property
    def key_width(self) -> int:
        return self.num_query_groups * self.kv_channels

    def products(self, seq_length: int) -> float:
        projections = self.hidden_size * (self.gated_query_width + self.query_width + 2 * self.key_width)
        return projections + self.query_width * seq_length * visible_share(seq_length, self.sliding_window)

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        heads, groups = self.num_attention_heads / ops.tp, self.num_query_groups / ops.tp
        query, key = heads * self.kv_channels, groups * self.kv_channels
        gates = query * self.attention_output_gate
        mixed, copied_query = ops.column * (query + 2 * key), ops.column * query * (1 < groups < heads)
        cost = ops.column_parallel(ops.hidden, query + gates + 2 * key, keeps_input=ops.keeps("attn_norm"))
        cost += Cost.of(ops.column * gates)
        if self.qk_norm_over_all_heads:
            copied = ops.column * (groups > 1)
            cost += ops.norm(ops.tokens, query, mixed + copied * query) + ops.norm(ops.tokens, key, copied * key)
        elif self.qk_layernorm:
            cost += ops.norm(ops.tokens * heads, self.kv_channels, mixed + copied_query)
            cost += ops.norm(ops.tokens * groups, self.kv_channels, 0)
        kept = ops.column * (query + key) if ops.has_rope or self.qk_layernorm else copied_query
        kept += 0 if self.qk_layernorm else mixed  # the values are a view of it
        share = visible_share(ops.seq_length, self.sliding_window)
        in_blocks = share < 1 or self.has_sinks or self.attn_logit_softcapping is not None
        core = ops.core_attention(query, key, key, query, kept, share, in_blocks)
        core += ops.part("attn_proj", Cost.of(ops.column * gates))  # the output before its gates
        return ops.part("qkv_linear", cost) + core + ops.attention_projection(query)


@dataclasses.dataclass(frozen=True)
class LatentAttention(_Heads):
    """DeepSeek's multi-head latent attention (MLA)."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int
    mla_rope_interleave: bool
    mla_norm_epsilon: float
    enable_mla_scale_q_lora: bool
    enable_mla_scale_kv_lora: bool

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * (self.qk_head_dim + self.qk_pos_emb_head_dim)

    @property
    def value_width(self) -> int:
        return self.num_attention_heads * self.v_head_dim

    @property
    def compressed_width(self) -> int:
        return self.kv_lora_rank + self.qk_pos_emb_head_dim

    @property
    def expanded_width(self) -> int:
        return self.num_attention_heads * (self.qk_head_dim + self.v_head_dim)

    def products(self, seq_length: int) -> float:
        hidden, query, value = self.hidden_size, self.query_width, self.value_width
        for_queries = self.q_lora_rank * (hidden + query) if self.q_lora_rank else hidden * query
        for_keys_and_values = hidden * self.compressed_width + self.kv_lora_rank * self.expanded_width
        return for_queries + for_keys_and_values + (query + value) * seq_length / 2 + value * hidden

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        query, value, expanded = self.query_width / ops.tp, self.value_width / ops.tp, self.expanded_width / ops.tp

        def through_latent(rank: int, outputs: float) -> Cost:
            down = ops.matmul(ops.own_tokens, ops.hidden, rank, 0)
            norm = ops.norm(ops.own_tokens, rank) if self.qk_layernorm else Cost()
            return down + norm + ops.column_parallel(rank, outputs)

        cost = Cost.of(ops.normed("attn_norm"))
        if self.q_lora_rank:
            cost += through_latent(self.q_lora_rank, query)
        else:
            cost += ops.column_parallel(ops.hidden, query, keeps_input=False)
        if ops.method.ulysses == 1 < ops.method.ring and not (ops.is_frozen or ops.config.fp8):  # a ring of latents
            cost += through_latent(self.kv_lora_rank, 0)
            kept = ops.column * (query + self.compressed_width)
            core = ops.ring_attention(query, query, value, value, kept, self.compressed_width)
        else:
            cost += through_latent(self.kv_lora_rank, expanded)
            core = ops.core_attention(query, query, value, value, ops.column * (2 * query + value))
        return ops.part("qkv_linear", cost) + ops.part("mla_up_proj", core, 0) + ops.attention_projection(value)


def mixer_of(options: SimpleNamespace, number: int) -> BlockKind:
    """`number` counts the model's layers from 0, without no-op layers."""
    if is_delta_net_layer(options, number):
        return from_options(DeltaNet, options)
    if options.multi_latent_attention:
        epsilon = options.mla_norm_epsilon or options.layernorm_epsilon
        return from_options(LatentAttention, options, mla_norm_epsilon=epsilon)
    width = options.kv_channels or options.hidden_size // max(options.num_attention_heads, 1)
    return from_options(
        Attention,
        options,
        num_query_groups=options.num_query_groups or options.num_attention_heads,
        kv_channels=width,
        sliding_window=window_of(options, number),
        query_pre_attn_scalar=None if options.query_pre_attn_scalar == width else options.query_pre_attn_scalar,
        attn_logit_softcapping=options.attn_logit_softcapping or None,
        add_qkv_bias=options.add_qkv_bias or options.add_bias_linear,
    )
