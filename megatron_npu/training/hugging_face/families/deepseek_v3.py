from collections.abc import Iterator

from megatron_npu.training.hugging_face.families.deepseek import (
    DEEPSEEK,
    MTP_KEY,
    describe_common_keys,
    read_common_keys,
)
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.rules import MTP_AFTER_LAYERS

# transformers does not read the last two, but other programs need them.
_ROUTING = {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def _read(config: Config, options: Config) -> Iterator[str]:
    yield from read_common_keys(config, options)
    options["mla_rope_interleave"] = bool(config["rope_interleave"])


def _describe(settings: Config) -> Config:
    return describe_common_keys(settings) | {"rope_interleave": settings.get("mla_rope_interleave")} | _ROUTING


DEEPSEEK_V3 = DEEPSEEK.variant(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    other_names=("deepseek3",),
    fixed={"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    | {"moe_router_group_score_topk": 2},
    defaults={"max_position_embeddings": 4096, "rope_interleave": True, "first_k_dense_replace": 3, MTP_KEY: 1}
    | {"n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    | {"topk_method": "noaux_tc"},
    required=_ROUTING,
    nullable=(*DEEPSEEK.nullable, "rope_interleave", "norm_topk_prob"),
    read_more=_read,
    describe_more=_describe,
    mtp=MTP_AFTER_LAYERS,
)
KIMI_K2 = DEEPSEEK_V3.variant("kimi_k2", DEEPSEEK_V3.class_name)
