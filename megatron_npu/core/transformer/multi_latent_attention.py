"""DeepSeek's attention: queries, keys and values are expanded from narrow latents, and all heads share a rotary key."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from megatron_npu.core.context_parallel.ring import Expansion
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.mxfp8 import MXDenseProducts
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.adapter import Adapter, factors_in_use
from megatron_npu.core.parameters.initialization import replicated_parameter
from megatron_npu.core.parameters.sharding import Box, Initializer, set_sharding, sharding_of
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.tensor_parallel.fp8 import linear_kernels
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.core.transformer.attention import AttentionBase, Heads
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.module import MegatronModule, is_standard
from megatron_npu.core.transformer.rotary_embedding import (
    RopeScaling,
    RotaryEmbedding,
    YarnScaling,
    tables_of,
    yarn_gain,
)
from megatron_npu.core.transformer.spec_utils import build_input_projection, build_module, build_output_projection
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron_npu.errors import ConfigError

# Under `mla_mm_split`, the matrices that give the two parts of each head of an up-projection.
_HALVES = {
    "linear_q_up_proj": ("linear_qk_nope", "linear_qk_rope"),
    "linear_kv_up_proj": ("linear_kv_nope", "linear_v"),
}


@dataclasses.dataclass
class MLASelfAttentionSubmodules:
    linear_q_proj: Any = None
    linear_q_down_proj: Any = None
    linear_q_up_proj: Any = None
    linear_kv_down_proj: Any = None
    linear_kv_up_proj: Any = None
    core_attention: Any = None
    linear_proj: Any = None
    q_layernorm: Any = None
    kv_layernorm: Any = None


class DownProjection(MegatronModule):
    """Replicated over TP. Each rank projects its own share of the sequence, so only the narrow latent is gathered."""

    def __init__(
        self, input_size: int, output_size: int, *, config: TransformerConfig, init_method: Initializer, **unused: Any
    ) -> None:
        super().__init__(config)
        self.weight = replicated_parameter(config, (output_size, input_size), init_method)
        self.products = linear_kernels(config).dense
        self.lora: Adapter | None = None

    def forward(self, input_: Tensor) -> tuple[Tensor, None]:
        fused, adapter = self.config.gradient_accumulation_fusion, factors_in_use(self.lora)
        return linear(input_, self.weight, self.products, fused=fused, adapter=adapter), None


def latent_rotary_embedding(
    config: MLATransformerConfig, scaling: RopeScaling | None = None, interpolation: float | None = None
) -> RotaryEmbedding:
    """The RoPE that the config describes. If a `scaling` is given, it replaces the config's YaRN."""
    if scaling is None and config.rope_type == "yarn":
        reach = config.rotary_scaling_factor, config.max_position_embeddings, config.rotary_base
        scaling = YarnScaling(*reach, config.beta_fast, config.beta_slow, config.mscale, config.mscale_all_dim)
    width, base = config.qk_pos_emb_head_dim, config.rotary_base
    return RotaryEmbedding(width, 1.0, seq_len_interpolation_factor=interpolation, rotary_base=base, scaling=scaling)


class MLASelfAttention(AttentionBase):
    config: MLATransformerConfig
    is_sparse = False

    def __init__(
        self,
        config: MLATransformerConfig,
        submodules: MLASelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.padding,
        cp_comm_type: str | None = None,
    ) -> None:
        if not isinstance(config, MLATransformerConfig):
            raise ConfigError("a spec with latent attention needs an MLATransformerConfig (--multi-latent-attention)")
        if config.our_view().enable_dsa_indexer != self.is_sparse:
            raise ConfigError(
                "--enable-dsa-indexer and a spec with SparseSelfAttention need each other; make the spec with "
                "get_gpt_decoder_block_spec"
            )
        super().__init__(config, layer_number, attn_mask_type)
        self.tensor_group, self.context_group = config.group("tp"), config.group("cp")
        self.q_head_dim = config.qk_head_dim + config.qk_pos_emb_head_dim
        gain = yarn_gain(config.rotary_scaling_factor, config.mscale)
        self.softmax_scale = config.softmax_scale or gain**2 / math.sqrt(self.q_head_dim)
        self.rotary_pos_emb = latent_rotary_embedding(config)

        hidden, heads = config.hidden_size, config.num_attention_heads
        q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
        self.query_widths = config.qk_head_dim, config.qk_pos_emb_head_dim
        self.key_value_widths = config.qk_head_dim, config.v_head_dim
        self.global_names: dict[str, str] = {}
        if q_rank is None:
            width = heads * self.q_head_dim
            self.linear_q_proj = build_input_projection(submodules.linear_q_proj, config, hidden, width)
        else:
            self.linear_q_down_proj = build_input_projection(submodules.linear_q_down_proj, config, hidden, q_rank)
            self.q_layernorm = self._latent_norm(submodules.q_layernorm, q_rank)
            self._add_up_projection("linear_q_up_proj", submodules.linear_q_up_proj, q_rank, self.query_widths)
        narrow = kv_rank + config.qk_pos_emb_head_dim
        self.linear_kv_down_proj = build_input_projection(submodules.linear_kv_down_proj, config, hidden, narrow)
        self.kv_layernorm = self._latent_norm(submodules.kv_layernorm, kv_rank)
        self._add_up_projection("linear_kv_up_proj", submodules.linear_kv_up_proj, kv_rank, self.key_value_widths)
        self.core_attention = self._build_core(submodules.core_attention, softmax_scale=self.softmax_scale)
        if isinstance(self.core_attention, DotProductAttention) and self.core_attention.context_method.ring > 1:
            self.core_attention.latent_expansion = self._expansion
        self.linear_proj = build_output_projection(submodules.linear_proj, config, heads * config.v_head_dim)

    def _add_up_projection(self, name: str, spec: Any, inputs: int, widths: tuple[int, int]) -> None:
        """Split or not, it is one logical tensor, so initial weights and checkpoints are the same."""
        heads, total = self.config.num_attention_heads, sum(widths)
        if not (self.config.mla_mm_split and all(widths)):
            self.add_module(name, build_input_projection(spec, self.config, inputs, heads * total))
            return
        own_heads = heads // self.tensor_group.size
        for half, first, width in zip(_HALVES[name], (0, widths[0]), widths, strict=True):
            layer: Any = build_input_projection(spec, self.config, inputs, heads * width)
            if not isinstance(layer, ColumnParallelLinear) or len(list(layer.parameters())) > 1:
                raise ConfigError(f"--mla-mm-split needs a plain ColumnParallelLinear as {name}; drop the flag")
            rows = range(self.tensor_group.rank * own_heads * total + first, heads * total, total)[:own_heads]
            boxes = (Box(n * width * inputs, (width, inputs), (inputs, 1), (row, 0)) for n, row in enumerate(rows))
            weight: Any = layer.weight
            record = dataclasses.replace(sharding_of(weight), global_shape=(heads * total, inputs), boxes=tuple(boxes))
            set_sharding(weight, record)
            self.add_module(half, layer)
            self.global_names[half] = name

    def _project_up(self, name: str, x: Tensor, widths: tuple[int, int]) -> Sequence[Tensor]:
        """The two parts of each head, [s, b, local heads, its width]."""
        if hasattr(self, name):
            return getattr(self, name)(x)[0].unflatten(-1, (-1, sum(widths))).split(widths, -1)
        halves = zip(_HALVES[name], widths, strict=True)
        return [getattr(self, half)(x)[0].unflatten(-1, (-1, width)) for half, width in halves]

    def _latent_norm(self, spec: Any, width: int) -> torch.nn.Module:
        eps = self.config.mla_norm_epsilon or self.config.layernorm_epsilon
        return build_module(spec or IdentityOp, config=self.config, hidden_size=width, eps=eps)

    def _compress(self, projection: torch.nn.Module, hidden_states: Tensor) -> Tensor:
        """The whole latent of this rank's tokens."""
        latent, _ = projection(hidden_states)
        if isinstance(projection, ColumnParallelLinear):  # as specs written for Megatron have it
            latent = mappings.gather_from_tensor_model_parallel_region(latent, self.tensor_group)
            if self.config.sequence_parallel:
                latent = mappings.scatter_to_sequence_parallel_region(latent, self.tensor_group)
        return latent

    @property
    def _projects_queries_first(self) -> bool:
        """The query adapter may share its A with the key adapter, and A's gradient must come from one backward pass."""
        return self.config.q_lora_rank is None and getattr(self.linear_q_proj, "lora", None) is not None

    def _latents(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What queries are made from, what keys and values are made from, and the rotary key [s, b, 1, r]."""
        config, for_query = self.config, hidden_states
        if config.q_lora_rank is not None:
            for_query = self.q_layernorm(self._compress(self.linear_q_down_proj, hidden_states))
            if config.enable_mla_scale_q_lora:
                for_query = for_query * math.sqrt(config.hidden_size / config.q_lora_rank)
        elif self._projects_queries_first:
            for_query, _ = self.linear_q_proj(hidden_states)
        compressed = self._compress(self.linear_kv_down_proj, hidden_states)
        latent, rotary_key = compressed.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], -1)
        latent = self.kv_layernorm(latent.contiguous())
        if config.enable_mla_scale_kv_lora:
            latent = latent * math.sqrt(config.hidden_size / config.kv_lora_rank)
        return for_query, latent, self._for_local_heads(rotary_key).unsqueeze(2)

    def _rotate(self, cos: Tensor, sin: Tensor, scale: float, x: Tensor, is_interleaved: bool | None = None) -> Tensor:
        """Applies RoPE. Interleaved channels are not put back in order, since the scores do not depend on it."""
        if self.config.mla_rope_interleave if is_interleaved is None else is_interleaved:
            x = rearrange(x, "... (pair two) -> ... (two pair)", two=2)
        return self.rotary(x, cos, sin, scale)

    def _key_value_projections(self) -> list[Any]:
        names = ["linear_kv_up_proj"] if hasattr(self, "linear_kv_up_proj") else _HALVES["linear_kv_up_proj"]
        return [getattr(self, name) for name in names]

    def _sends_latent(self) -> bool:
        """A ring can carry the latent if expanding it is a plain product, which any rank can repeat."""
        core = self.core_attention
        if not (
            is_standard(core, DotProductAttention, "forward")
            and core.context_method.ulysses == 1 < core.context_method.ring
        ):
            return False
        return not self.config.fp8 and all(
            is_standard(layer, ColumnParallelLinear, "forward")
            and len(list(layer.parameters())) == 1
            and not isinstance(layer.products, MXDenseProducts)
            for layer in self._key_value_projections()
        )

    def _expansion(self) -> Expansion:
        return Expansion(self._expand_on_arrival, tuple(layer.weight for layer in self._key_value_projections()))

    def _expand_on_arrival(self, latent: Tensor, rotary_key: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.config.num_attention_heads // self.tensor_group.size
        parts = [linear(latent, weight, DenseProducts()).unflatten(-1, (heads, -1)) for weight in weights]
        key, value = parts if len(parts) == 2 else parts[0].split(self.key_value_widths, -1)
        return torch.cat([key, rotary_key.expand(-1, -1, heads, -1)], -1), value

    def _for_local_heads(self, x: Tensor) -> Tensor:
        """`x` for all tokens of this CP rank. Backward sums its gradient over TP, as each rank has only some heads."""
        if self.config.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(x, group=self.tensor_group)
        return mappings.copy_to_tensor_model_parallel_region(x, self.tensor_group)

    def _expand(
        self, for_query: Tensor, latent: Tensor, rotary_key: Tensor, rotate: Callable[[Tensor], Tensor]
    ) -> Heads:
        """Queries, keys and values, each [s, b, local heads, its width]; or for a ring, queries and latents."""
        for_queries = "linear_q_proj" if self.config.q_lora_rank is None else "linear_q_up_proj"
        if self._projects_queries_first:
            query, rotary_query = for_query.unflatten(-1, (-1, self.q_head_dim)).split(self.query_widths, -1)
        else:
            query, rotary_query = self._project_up(for_queries, for_query, self.query_widths)
        query = torch.cat([query, rotate(rotary_query)], -1)
        if self._sends_latent():
            return query, self._for_local_heads(latent), rotate(rotary_key)
        key, value = self._project_up("linear_kv_up_proj", latent, self.key_value_widths)
        rotary_key = rotate(rotary_key).expand(-1, -1, key.shape[2], -1)
        # A copy, or attention would keep the keys' half of an unsplit product alive until backward.
        return query, torch.cat([key, rotary_key], -1), value.contiguous()

    def _tables(
        self, angles: Tensor | None, scale: float, rotary_key: Tensor, cache: InferenceParams | None
    ) -> tuple[Tensor, Tensor, float]:
        """Cos, sin and their scale. Without `angles`, they are made here from the config."""
        if angles is None:
            length, offset = len(rotary_key) * self.context_group.size, cache.sequence_len_offset if cache else 0
            angles = own_positions(self.rotary_pos_emb(length, offset, rotary_key.device), 0, self.context_group)
            scale = self.rotary_pos_emb.magnitude
        return *tables_of(angles), scale

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        inference_context: InferenceParams | None = None,
        rotary_pos_emb: Tensor | None = None,
        rotary_scale: float = 1.0,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """A model makes the angles once for all layers. Without them, they are made here from the config."""
        latents = self.part_policy.run("qkv_linear", self._latents, hidden_states)
        rotate = functools.partial(
            self._rotate, *self._tables(rotary_pos_emb, rotary_scale, latents[2], inference_context)
        )

        def expand_and_attend(for_query: Tensor, latent: Tensor, rotary_key: Tensor) -> Tensor:
            heads = self.part_policy.run("qkv_linear", self._expand, for_query, latent, rotary_key, rotate)
            return self._attend(heads, attention_mask, attention_bias, packed_seq_params, inference_context)

        context = self.part_policy.run("mla_up_proj", expand_and_attend, *latents)
        return self.part_policy.run("attn_proj", self.linear_proj, context)
