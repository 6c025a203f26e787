"""Ling 2: GLM-4.5's blocks under other names. Ling 1 has the same model_type, and another router."""

import dataclasses
import functools

from megatron_npu.core.models.mixers import Attention
from megatron_npu.training.hugging_face.families.deepseek import describe_experts, read_experts
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.glm4_moe import GLM4_MOE
from megatron_npu.training.hugging_face.families.rules import MTP_AFTER_LAYERS, Fused, linear

_CLASS = "BailingMoeV2ForCausalLM"
_FIXED_KEYS = {"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "norm_topk_prob": True}
_FIXED_KEYS |= {"use_bias": False, "embedding_dropout": 0.0, "output_dropout": 0.0}
_QKV = {"attention.query_key_value": Fused(("query_width", "key_width", "key_width"))}


def _describe(settings: Config) -> Config:
    experts = describe_experts(settings)
    names = {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"}
    return {names.get(key, key): value for key, value in experts.items()} | _FIXED_KEYS | {"router_dtype": "fp32"}


BAILING_MOE = GLM4_MOE.variant(
    "bailing_moe",
    _CLASS,
    other_names=("bailing_mini", "bailing", "ling_v2"),
    # Versions of the model's code differ on the default of partial_rotary_factor, so it must be given.
    without=("attention_bias", "partial_rotary_factor", "n_routed_experts", "num_local_experts"),
    settings={"use_qkv_bias": "add_qkv_bias", "partial_rotary_factor": "rotary_percent"}
    | {"num_experts": "num_moe_experts"},
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 600000.0, "max_position_embeddings": 32768, "head_dim": 128}
    | {"num_key_value_heads": 4, "use_qkv_bias": False, "use_qk_norm": True}
    | {"num_shared_experts": 1, "n_group": 8, "topk_group": 4},
    required=_FIXED_KEYS | {"architectures": [_CLASS], "norm_head": False},
    nullable=("num_shared_experts",),
    read_more=functools.partial(read_experts, shared_key="num_shared_experts"),
    describe_more=_describe,
    mtp=dataclasses.replace(MTP_AFTER_LAYERS, copies={}),
    rules={Attention: linear("self_attention.linear_qkv", _QKV, "hidden_size", "add_qkv_bias", "num_query_groups")},
    renames={
        "embed_tokens": "word_embeddings",
        "self_attn.o_proj": "attention.dense",
        "self_attn.q_norm": "attention.query_layernorm",
        "self_attn.k_norm": "attention.key_layernorm",
        "e_score_correction_bias": "expert_bias",
        "shared_head.norm": "final_layernorm",
    },
)
