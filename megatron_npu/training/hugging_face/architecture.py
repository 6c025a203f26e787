"""What a model computes, however its flags spell it and whatever its layout."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.features import FeatureConfig
from megatron_npu.options import flags_of, options_of
from megatron_npu.training.model_flags import MODEL_OPTION_GROUPS
from megatron_npu.training.rope_flags import ALL_SCALING_OPTIONS, SCALING_OPTIONS, with_one_rope_spelling

OPTIONS = {field.name: field for group in (*MODEL_OPTION_GROUPS, FeatureConfig) for field, _ in options_of(group)}
LATENT_OPTIONS = (
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("mla_rope_interleave", "mla_norm_epsilon", "enable_mla_scale_q_lora", "enable_mla_scale_kv_lora"),
)
_GROUP_OPTIONS = ("moe_router_num_groups", "moe_router_group_topk", "moe_router_group_score_topk")
# The other options that decide a field of Architecture.
ALSO_SET_BY = {
    "num_layers": ("noop_layers",),
    "add_qkv_bias": ("add_bias_linear",),
    "rope_scaling_type": ("use_rope_scaling", "rotary_scaling_factor"),
    "rope_scaling_factor": ("max_position_embeddings", "rotary_scaling_factor"),
    "rotary_percent": ("partial_rotary_factor",),
    "moe_layer_freq": ("first_k_dense_replace",),
    "moe_ffn_hidden_size": ("ffn_hidden_size",),
    "moe_router_pre_softmax": ("norm_topk_prob",),
    "moe_shared_expert_intermediate_size": ("n_shared_experts",),
}


def flag(name: str) -> str:
    return flags_of(OPTIONS[name])[0]


def with_defaults(values: dict[str, Any]) -> argparse.Namespace:
    return argparse.Namespace(**{name: field.default for name, field in OPTIONS.items()} | values)


def layer_slots(args: argparse.Namespace) -> list[int]:
    """Our number of each Hugging Face layer."""
    return [slot for slot in range(args.num_layers) if slot not in (getattr(args, "noop_layers", None) or ())]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Models with equal architectures compute the same from the same weights, so every option that changes the logits
    needs a field here. A field has its option's name, and is None where that option has no effect."""

    num_layers: int  # without no-op layers
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int | None
    multi_latent_attention: bool
    q_lora_rank: int | None
    kv_lora_rank: int | None
    qk_head_dim: int | None
    qk_pos_emb_head_dim: int | None
    v_head_dim: int | None
    mla_rope_interleave: bool | None
    mla_norm_epsilon: float | None
    enable_mla_scale_q_lora: bool | None
    enable_mla_scale_kv_lora: bool | None
    ffn_hidden_size: int | None
    padded_vocab_size: int
    untie_embeddings_and_output_weights: bool
    normalization: str
    layernorm_epsilon: float
    qk_layernorm: bool
    swiglu: bool
    add_bias_linear: bool
    add_qkv_bias: bool
    position_embedding_type: str
    rotary_base: float
    rotary_percent: float
    rotary_seq_len_interpolation_factor: float | None
    rope_scaling_type: str | None
    rope_scaling_factor: float | None
    low_freq_factor: float | None
    high_freq_factor: float | None
    original_max_position_embeddings: float | None
    rope_scaling_original_max_position_embeddings: int | None
    beta_fast: float | None
    beta_slow: float | None
    rope_scaling_mscale: float | None
    rope_scaling_mscale_all_dim: float | None
    long_factor: Sequence[float] | None
    short_factor: Sequence[float] | None
    long_mscale: float | None
    short_mscale: float | None
    num_moe_experts: int | None
    moe_layer_freq: list[int] | None  # 1 for each MoE layer, and 0 for each dense one
    moe_ffn_hidden_size: int | None
    moe_router_topk: int | None
    moe_router_score_function: str | None
    moe_router_pre_softmax: bool | None  # and not normalised afterwards
    moe_router_topk_scaling_factor: float | None
    moe_router_num_groups: int | None
    moe_router_group_topk: int | None
    moe_router_group_score_topk: int | None
    moe_router_enable_expert_bias: bool | None
    moe_apply_probs_on_input: bool | None
    moe_shared_expert_intermediate_size: int | None

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Architecture":
        """Before or after validation. Options that `args` lacks have their defaults."""
        args = with_one_rope_spelling(with_defaults(vars(args)))
        heads, slots = args.num_attention_heads, layer_slots(args)
        pattern = [int(_is_moe_layer(args, slot)) for slot in slots]
        expert_width = args.moe_ffn_hidden_size or args.ffn_hidden_size
        is_normalized = (
            args.norm_topk_prob and args.moe_router_topk > 1
        ) or args.moe_router_score_function == "sigmoid"
        values = {field.name: getattr(args, field.name) for field in dataclasses.fields(cls)}
        values.update(
            num_layers=len(slots),
            num_query_groups=(args.num_query_groups or 1) if args.group_query_attention else heads,
            kv_channels=args.kv_channels or args.hidden_size // max(heads, 1),
            ffn_hidden_size=None if all(pattern) else args.ffn_hidden_size,
            add_qkv_bias=args.add_qkv_bias or args.add_bias_linear,
            moe_layer_freq=pattern,
            moe_ffn_hidden_size=expert_width,
            moe_router_pre_softmax=args.moe_router_pre_softmax and not is_normalized,
            moe_shared_expert_intermediate_size=args.moe_shared_expert_intermediate_size
            or (args.n_shared_experts and args.n_shared_experts * expert_width)
            or None,
        )
        if args.use_rotary_position_embeddings:
            values["position_embedding_type"] = "rope"
        for factor in ("rotary_seq_len_interpolation_factor", "moe_router_topk_scaling_factor"):
            values[factor] = None if values[factor] == 1 else values[factor]
        values.update(dict.fromkeys(set(ALL_SCALING_OPTIONS) - set(SCALING_OPTIONS.get(args.rope_scaling_type, ()))))
        if args.multi_latent_attention:
            values.update(kv_channels=None, mla_norm_epsilon=args.mla_norm_epsilon or args.layernorm_epsilon)
            if args.position_embedding_type == "none":  # it turns its channels all the same
                values["position_embedding_type"] = "rope"
        else:
            values.update(dict.fromkeys(LATENT_OPTIONS))
        if (chosen := args.moe_router_group_topk) and chosen < (args.moe_router_num_groups or 0):
            values["moe_router_group_score_topk"] = args.moe_router_group_score_topk or args.moe_router_topk // chosen
        else:
            values.update(dict.fromkeys(_GROUP_OPTIONS))
        if not any(pattern):
            values.update(dict.fromkeys(name for name in values if "moe_" in name))
        return cls(**values)

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * _total(self.kv_channels, self.qk_head_dim, self.qk_pos_emb_head_dim)

    @property
    def key_width(self) -> int:
        return self.num_query_groups * _total(self.kv_channels)

    @property
    def value_width(self) -> int:
        return self.num_attention_heads * _total(self.v_head_dim)

    @property
    def compressed_width(self) -> int:
        return _total(self.kv_lora_rank, self.qk_pos_emb_head_dim)

    @property
    def expanded_width(self) -> int:
        return self.num_attention_heads * _total(self.qk_head_dim, self.v_head_dim)

    @property
    def lacks_query_latent(self) -> bool:
        return self.q_lora_rank is None

    @property
    def twice_hidden_size(self) -> int:
        return 2 * self.hidden_size

    @property
    def gated_expert_width(self) -> int:
        return 2 * (self.moe_ffn_hidden_size or 0)

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        theirs = vars(other)
        return {name: (value, theirs[name]) for name, value in vars(self).items() if value != theirs[name]}


def _total(*widths: int | None) -> int:
    return sum(filter(None, widths))


def _is_moe_layer(args: argparse.Namespace, slot: int) -> bool:
    if not args.num_moe_experts or slot < (args.first_k_dense_replace or 0):
        return False
    pattern = args.moe_layer_freq  # validation reports one that is 0 or too short
    return any(pattern[slot : slot + 1]) if isinstance(pattern, list) else slot % (pattern or 1) == 0
