from collections.abc import Iterator

from megatron_npu.training.hugging_face.families.deepseek import DEEPSEEK, describe_common_keys, read_common_keys
from megatron_npu.training.hugging_face.families.family import Config


def _read(config: Config, options: Config) -> Iterator[str]:
    yield from read_common_keys(config, options)
    if config["topk_method"] not in ("greedy", "group_limited_greedy"):
        yield f"has topk_method {config['topk_method']!r}; the supported ones are greedy and group_limited_greedy"


def _describe(settings: Config) -> Config:
    method = "group_limited_greedy" if settings.get("moe_router_group_topk") else "greedy"
    return describe_common_keys(settings) | {"topk_method": method, "norm_topk_prob": False}


DEEPSEEK_V2 = DEEPSEEK.variant(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    other_names=("deepseek2-lite",),
    fixed={"moe_router_pre_softmax": True, "moe_router_group_score_topk": 1},
    defaults={"max_position_embeddings": 2048, "first_k_dense_replace": 0, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.0, "topk_method": "greedy"},
    required={"norm_topk_prob": False, "scoring_func": "softmax"},
    read_more=_read,
    describe_more=_describe,
)
