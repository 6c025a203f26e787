"""Self-attention with grouped queries, split over the tensor-parallel ranks by groups of heads."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.ops.rotary import HeadNorms, split_heads
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.sharding import QUERY, set_sharding, sharding_of
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.tensor_parallel.saved_tensors import saved_by
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.module import MegatronModule, is_ours, is_standard
from megatron_npu.core.transformer.norm import is_standard_rms_norm
from megatron_npu.core.transformer.rotary_embedding import tables_of
from megatron_npu.core.transformer.spec_utils import build_input_projection, build_module, build_output_projection
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import raise_config_problems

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
        self.layer_number, self.attn_mask_type = layer_number, attn_mask_type
        self.cache_number = layer_number  # a layer with two attentions gives the second another
        self.activations, self.rotary = ActivationPolicy(config), config.kernels().rotary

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
        return self.activations.run("core_attn", attend, query, key, value)


class SelfAttention(AttentionBase):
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
        width, bias = (heads + 2 * groups) * config.kv_channels, config.add_bias_linear or config.add_qkv_bias
        self.linear_qkv = build_input_projection(submodules.linear_qkv, config, config.hidden_size, width, bias=bias)
        if record := getattr(getattr(self.linear_qkv, "weight", None), "sharding", None):
            head = config.kv_channels
            bands = (QUERY, heads // groups * head), ("key", head), ("value", head)
            set_sharding(self.linear_qkv.weight, dataclasses.replace(record, matrices=bands))
        self.q_layernorm = self._head_norm(submodules.q_layernorm)
        self.k_layernorm = self._head_norm(submodules.k_layernorm)
        self.core_attention = self._build_core(submodules.core_attention)
        self.linear_proj = build_output_projection(submodules.linear_proj, config, heads * config.kv_channels)

    def _head_norm(self, spec: Any) -> Any:
        config = self.config
        norm = build_module(
            spec or IdentityOp, config=config, hidden_size=config.kv_channels, eps=config.layernorm_epsilon
        )
        for param in norm.parameters():  # each rank norms only its own heads
            set_sharding(param, dataclasses.replace(sharding_of(param), has_partial_grad=True))
        return norm

    def _project(self, hidden_states: Tensor) -> Tensor:
        """[s, b, groups, the group's queries then its key then its value, d]."""
        queries_per_group = self.config.num_attention_heads // self.config.num_query_groups
        return self.linear_qkv(hidden_states)[0].unflatten(-1, (-1, queries_per_group + 2, self.config.kv_channels))

    def get_query_key_value_tensors(self, hidden_states: Tensor) -> Heads:
        """Each [s, b, local heads, d]."""
        query, key, value = split_heads(self._project(hidden_states))
        return self.q_layernorm(query), self.k_layernorm(key), value

    def _turned_heads(self, hidden_states: Tensor, angles: Tensor, scale: float) -> Heads:
        """Queries, keys and values after RoPE: in one op, unless a user has changed one of the steps."""
        (cos, sin), q_norm, k_norm = tables_of(angles), self.q_layernorm, self.k_layernorm
        if is_ours(self.get_query_key_value_tensors):
            if all(is_standard(norm, IdentityOp, "forward") for norm in (q_norm, k_norm)):
                return self.rotary.split_norm_turn(self._project(hidden_states), None, cos, sin, scale)
            if is_standard_rms_norm(q_norm) and is_standard_rms_norm(k_norm) and q_norm.eps == k_norm.eps:
                norms = HeadNorms(q_norm.kernel, q_norm.weight, k_norm.weight, q_norm.eps)
                return self.rotary.split_norm_turn(self._project(hidden_states), norms, cos, sin, scale)
        query, key, value = self.get_query_key_value_tensors(hidden_states)
        return self.rotary(query, cos, sin, scale), self.rotary(key, cos, sin, scale), value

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
            if rotary_pos_emb is None:
                heads = self.get_query_key_value_tensors(hidden_states)
            else:
                heads = self._turned_heads(hidden_states, rotary_pos_emb, rotary_scale)
        context = self._attend(heads, attention_mask, attention_bias, packed_seq_params, inference_context)
        return self.activations.run("attn_proj", self.linear_proj, context)
