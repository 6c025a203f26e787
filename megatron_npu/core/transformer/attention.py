"""Self-attention with grouped queries, split over the tensor-parallel ranks by groups of heads."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.ops.rotary import HeadNorms, neighbours_apart, split_heads
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.sharding import QUERY, set_sharding, sharding_of
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.tensor_parallel.saved_tensors import saved_by
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.delta_net_options import require_softmax_layer
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.module import MegatronModule, is_ours, is_standard
from megatron_npu.core.transformer.norm import AllHeadsNorm, Norm, is_standard_rms_norm
from megatron_npu.core.transformer.rotary_embedding import tables_of
from megatron_npu.core.transformer.spec_utils import build_input_projection, build_module, build_output_projection
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError, raise_config_problems

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values


@dataclasses.dataclass
class SelfAttentionSubmodules:
    linear_qkv: Any = None
    core_attention: Any = None
    linear_proj: Any = None
    q_layernorm: Any = None
    k_layernorm: Any = None


class AttentionBase(MegatronModule):
    """What plain and latent attention share: the core between the projections, with its cache and its recompute."""

    core_attention: Any

    def __init__(self, config: TransformerConfig, layer_number: int, attn_mask_type: AttnMaskType) -> None:
        super().__init__(config)
        require_softmax_layer(config, layer_number)
        self.layer_number, self.attn_mask_type = layer_number, attn_mask_type
        self.cache_number = layer_number  # its key in the KV cache; a shortcut layer changes that of its second
        self.part_policy = ActivationPolicy(config)
        self.rotary = config.kernels().rotary

    def _build_core(self, spec: Any, **options: Any) -> Any:
        options |= {"layer_number": self.layer_number, "attn_mask_type": self.attn_mask_type, "attention_type": "self"}
        return build_module(spec, config=self.config, **options)

    def _attend(
        self, heads: Heads, mask: Tensor | None, bias: Tensor | None, packing: Any, cache: InferenceParams | None
    ) -> Tensor:
        query, key, value = heads
        if cache is not None:
            key, value = cache.extend(self.cache_number, key, value)
        options = {"attention_mask": mask, "attention_bias": bias, "packed_seq_params": packing}
        attend = functools.partial(self.core_attention, attn_mask_type=self.attn_mask_type, **options)
        return self.part_policy.run("core_attn", attend, query, key, value)


class SelfAttention(AttentionBase):
    """The rows of `linear_qkv` are ordered by query group: queries, key, value. Each query is followed by any gate."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: SelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.padding,
        cp_comm_type: str | None = None,
    ) -> None:
        super().__init__(config, layer_number, attn_mask_type)
        heads, groups, tp = config.num_attention_heads, config.num_query_groups, config.group("tp").size
        raise_config_problems(divisibility_problems("num_query_groups", groups, "the tensor-parallel size", tp))
        head, is_gated = config.kv_channels, config.our_view().attention_output_gate
        queries = (
            ((QUERY, head), ("gate", head)) * (heads // groups) if is_gated else ((QUERY, heads // groups * head),)
        )
        bands = *queries, ("key", head), ("value", head)
        width, bias = groups * sum(rows for _, rows in bands), config.add_bias_linear or config.add_qkv_bias
        self.linear_qkv = build_input_projection(submodules.linear_qkv, config, config.hidden_size, width, bias=bias)
        if record := getattr(getattr(self.linear_qkv, "weight", None), "sharding", None):
            set_sharding(self.linear_qkv.weight, dataclasses.replace(record, matrices=bands))
        self.q_layernorm = self._head_norm(submodules.q_layernorm, heads)
        self.k_layernorm = self._head_norm(submodules.k_layernorm, groups)
        self.core_attention = self._build_core(submodules.core_attention)
        self.linear_proj = build_output_projection(submodules.linear_proj, config, heads * config.kv_channels)

    def _head_norm(self, spec: Any, heads: int) -> Any:
        config = self.config
        if config.our_view().qk_norm_over_all_heads:
            if spec is not Norm:
                raise ConfigError("qk_norm_over_all_heads needs the standard q_layernorm and k_layernorm in the spec")
            return AllHeadsNorm(config, heads * config.kv_channels, config.layernorm_epsilon)
        norm = build_module(
            spec or IdentityOp, config=config, hidden_size=config.kv_channels, eps=config.layernorm_epsilon
        )
        for param in norm.parameters():  # each rank norms only its own heads
            set_sharding(param, dataclasses.replace(sharding_of(param), has_partial_grad=True))
        return norm

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """[s, b, groups, the group's queries then its key then its value, d], and any gates as [s, b, heads * d]."""
        config, (mixed, _) = self.config, self.linear_qkv(hidden_states)
        queries_per_group = config.num_attention_heads // config.num_query_groups
        if not config.our_view().attention_output_gate:
            return mixed.unflatten(-1, (-1, queries_per_group + 2, config.kv_channels)), None
        pairs = mixed.unflatten(-1, (-1, queries_per_group + 1, 2, config.kv_channels))
        gated, key_and_value = pairs.split([queries_per_group, 1], 3)
        query, gate = gated.unbind(4)
        return torch.cat([query, key_and_value.squeeze(3)], 3), gate.flatten(2).sigmoid()

    def _normed_heads(self, mixed: Tensor) -> Heads:
        query, key, value = split_heads(mixed)
        return self.q_layernorm(query), self.k_layernorm(key), value

    def get_query_key_value_tensors(self, hidden_states: Tensor) -> Heads:
        """Each [s, b, local heads, d]."""
        return self._normed_heads(self._project(hidden_states)[0])

    def _rotated(self, heads: Heads, angles: Tensor | None, scale: float) -> Heads:
        if angles is None:
            return heads
        (query, key, value), (cos, sin) = heads, tables_of(angles)
        if self.config.rotary_interleaved:
            query, key = (neighbours_apart(x, cos.shape[-1]) for x in (query, key))
        return self.rotary(query, cos, sin, scale), self.rotary(key, cos, sin, scale), value

    def _rotated_heads(self, mixed: Tensor, angles: Tensor | None, scale: float) -> Heads:
        """Queries, keys and values after their norms and RoPE: in one op, if each step is the usual one."""
        q_norm, k_norm = self.q_layernorm, self.k_layernorm
        if angles is not None and not self.config.rotary_interleaved:
            if all(is_standard(norm, IdentityOp, "forward") for norm in (q_norm, k_norm)):
                return self.rotary.split_norm_rotate(mixed, None, *tables_of(angles), scale)
            if is_standard_rms_norm(q_norm) and is_standard_rms_norm(k_norm) and q_norm.eps == k_norm.eps:
                norms = HeadNorms(q_norm.kernel, q_norm.effective_weight(), k_norm.effective_weight(), q_norm.eps)
                return self.rotary.split_norm_rotate(mixed, norms, *tables_of(angles), scale)
        return self._rotated(self._normed_heads(mixed), angles, scale)

    def _heads_and_gate(
        self, hidden_states: Tensor, angles: Tensor | None, scale: float
    ) -> tuple[Heads, Tensor | None]:
        if is_ours(self.get_query_key_value_tensors):
            mixed, gate = self._project(hidden_states)
            return self._rotated_heads(mixed, angles, scale), gate
        # A user's method returns no gates, so those take a projection of their own.
        gate = self._project(hidden_states)[1] if self.config.our_view().attention_output_gate else None
        return self._rotated(self.get_query_key_value_tensors(hidden_states), angles, scale), gate

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        inference_context: InferenceParams | None = None,
        rotary_pos_emb: Tensor | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        rotary_scale: float = 1.0,
    ) -> tuple[Tensor, Tensor | None]:
        with saved_by("qkv_linear"):
            heads, gate = self._heads_and_gate(hidden_states, rotary_pos_emb, rotary_scale)
        context = self._attend(heads, attention_mask, attention_bias, packed_seq_params, inference_context)
        if gate is not None:
            with saved_by("attn_proj"):
                context = context * gate
        return self.part_policy.run("attn_proj", self.linear_proj, context)
