"""Hunyuan 3: GLM-4.5's blocks without groups of experts, and with RoPE on whole heads."""

import dataclasses
from collections.abc import Iterator

from megatron_npu.training.hugging_face.families.deepseek import (
    describe_experts,
    describe_mlp_types,
    is_listed_as_sparse,
    mlp_type_problems,
    read_experts,
)
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.glm4_moe import GLM4_MOE
from megatron_npu.training.hugging_face.families.rules import MTP_AFTER_LAYERS, STACKED_MOE_MLP

# transformers does not read these, but other programs need them.
_ALWAYS_ON = dict.fromkeys(("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"), True)
_MTP_NORM = {"shared_head.norm": "final_layernorm"}


def _read(config: Config, options: Config) -> Iterator[str]:
    yield from read_experts(config | {"n_group": 1}, options, "num_shared_experts")
    yield from mlp_type_problems(config)


def _describe(settings: Config) -> Config:
    experts = describe_experts(settings)
    return _ALWAYS_ON | {
        "router_scaling_factor": experts["routed_scaling_factor"],
        "num_shared_experts": experts["n_shared_experts"],
        "expert_hidden_dim": experts["moe_intermediate_size"],
        "first_k_dense_replace": experts["first_k_dense_replace"],
        **describe_mlp_types(settings),
    }


HY_V3 = GLM4_MOE.variant(
    "hy_v3",
    "HYV3ForCausalLM",
    other_names=("hunyuan3",),
    without=("partial_rotary_factor", "attention_bias", "use_qk_norm", "n_routed_experts", "routed_scaling_factor"),
    settings={"num_experts": "num_moe_experts", "router_scaling_factor": "moe_router_topk_scaling_factor"},
    fixed={"qk_layernorm": True},
    defaults={"head_dim": 128, "rope_theta": 11158840.0, "router_scaling_factor": 2.826, "num_shared_experts": 1},
    required={"partial_rotary_factor": 1.0, "attention_bias": False, "mlp_bias": False} | _ALWAYS_ON,
    aliases={"num_local_experts": "num_experts"},
    is_moe_layer=is_listed_as_sparse,
    read_more=_read,
    describe_more=_describe,
    mtp=dataclasses.replace(MTP_AFTER_LAYERS, copies={}),
    renames={"gate.e_score_correction_bias": "expert_bias", "mlp.gate": "mlp.router.gate"}
    | {"shared_experts": "shared_mlp", **_MTP_NORM},
    peft_spelling={
        "renames": {"gate.e_score_correction_bias": "e_score_correction_bias", **_MTP_NORM},
        "moe_mlp": STACKED_MOE_MLP,
    },
)
