"""The families with latent attention: DeepSeek-V2, DeepSeek-V3 and Kimi-K2."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.training.hugging_face import families
from megatron_npu.training.hugging_face.architecture import Architecture
from megatron_npu.training.hugging_face.families import Config, Family

MTP_KEY = "num_nextn_predict_layers"
LATENT_NORM_EPSILON = 1e-6  # transformers' own for the latents, whatever rms_norm_eps is

_SETTINGS = {key: name for key, name in families.SETTINGS.items() if key != "head_dim"} | {
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
    "n_routed_experts": "num_moe_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}
_FIXED = families.FIXED | {
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "mla_norm_epsilon": LATENT_NORM_EPSILON,
    "moe_router_dtype": "fp32",
}
_DEFAULTS = families.DEFAULTS | {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_REQUIRED = families.REQUIRED | {"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1}
_COUNTS = ("q_lora_rank", "n_shared_experts", "n_group", "topk_group", "first_k_dense_replace", MTP_KEY)


def _read(config: Config, options: dict[str, Any]) -> Iterator[str]:
    """Adds what both generations have beside their plain settings."""
    for key in _COUNTS:
        if (value := config.get(key)) is not None and (type(value) is not int or value < 0):
            yield f"has the invalid {key} {value!r}; restore the original"
    options.update(q_lora_rank=config["q_lora_rank"], n_shared_experts=config["n_shared_experts"] or None)
    groups, chosen = config.get("n_group") or 1, config.get("topk_group")
    if config["topk_method"] != "greedy" and chosen and chosen < groups:
        options.update(moe_router_num_groups=groups, moe_router_group_topk=chosen)


def _read_v2(config: Config, options: dict[str, Any]) -> Iterator[str]:
    yield from _read(config, options)
    if config["topk_method"] not in ("greedy", "group_limited_greedy"):
        yield f"has topk_method {config['topk_method']!r}; the supported ones are greedy and group_limited_greedy"


def _read_v3(config: Config, options: dict[str, Any]) -> Iterator[str]:
    yield from _read(config, options)
    options["mla_rope_interleave"] = bool(config["rope_interleave"])


def _describe(model: Architecture) -> Config:
    """A model without experts gets some that no layer uses."""
    width, pattern = model.moe_ffn_hidden_size or model.ffn_hidden_size or 1, model.moe_layer_freq or []
    return {
        "q_lora_rank": model.q_lora_rank,
        "n_routed_experts": model.num_moe_experts or 2,
        "num_experts_per_tok": model.moe_router_topk or 2,
        "moe_intermediate_size": width,
        "routed_scaling_factor": float(model.moe_router_topk_scaling_factor or 1),
        "n_shared_experts": (model.moe_shared_expert_intermediate_size or 0) // width,
        "first_k_dense_replace": pattern.index(1) if pattern else model.num_layers,
        "n_group": model.moe_router_num_groups or 1,
        "topk_group": model.moe_router_group_topk or 1,
    }


def _describe_v2(model: Architecture) -> Config:
    method = "group_limited_greedy" if model.moe_router_group_topk else "greedy"
    return _describe(model) | {"topk_method": method, "norm_topk_prob": False}


def _describe_v3(model: Architecture) -> Config:
    # Other readers than transformers need the last two.
    routing = {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    return _describe(model) | {"rope_interleave": model.mla_rope_interleave} | routing


_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    _SETTINGS,
    _FIXED
    | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "moe_router_group_score_topk": 2},
    _DEFAULTS
    | {"max_position_embeddings": 4096, "rope_interleave": True, "first_k_dense_replace": 3, "n_shared_experts": 1}
    | {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, MTP_KEY: 1}
    | {"topk_method": "noaux_tc"},
    moe_mlp=families.moe_rules("mlp", families.PROJECTIONS),
    opposites=families.TIED,
    required=_REQUIRED | {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    is_moe_layer=lambda config, layer: layer >= config["first_k_dense_replace"],
    nullable=("q_lora_rank", "n_shared_experts", "rope_interleave", "norm_topk_prob"),
    read_more=_read_v3,
    describe_more=_describe_v3,
)
_V2 = dataclasses.replace(
    _V3,
    model_type="deepseek_v2",
    class_name="DeepseekV2ForCausalLM",
    fixed=_FIXED | {"moe_router_pre_softmax": True, "moe_router_group_score_topk": 1},
    defaults=_DEFAULTS
    | {"max_position_embeddings": 2048, "first_k_dense_replace": 0, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.0, "topk_method": "greedy"},
    required=_REQUIRED | {"norm_topk_prob": False, "scoring_func": "softmax"},
    nullable=("q_lora_rank", "n_shared_experts"),
    read_more=_read_v2,
    describe_more=_describe_v2,
)
FAMILIES = (_V3, _V2, dataclasses.replace(_V3, model_type="kimi_k2"))
