"""What the generations of DeepSeek have in common."""

from collections.abc import Iterator

from megatron_npu.training.hugging_face.families.family import DECODER, Config
from megatron_npu.training.hugging_face.families.rules import MTP_AFTER_LAYERS, moe_rules

MTP_KEY = str(MTP_AFTER_LAYERS.key)


def _count_problems(config: Config, *keys: str) -> Iterator[str]:
    for key in keys:
        if (value := config.get(key)) is not None and (type(value) is not int or value < 0):
            yield f"has the invalid {key} {value!r}; restore the original"


def read_experts(config: Config, options: Config, shared_key: str = "n_shared_experts") -> Iterator[str]:
    yield from _count_problems(config, shared_key, "n_group", "topk_group", "first_k_dense_replace", MTP_KEY)
    options["n_shared_experts"] = config[shared_key] or None
    groups, chosen = config.get("n_group") or 1, config.get("topk_group")
    if config.get("topk_method") != "greedy" and chosen and chosen < groups:
        options.update(moe_router_num_groups=groups, moe_router_group_topk=chosen)


def read_common_keys(config: Config, options: Config) -> Iterator[str]:
    yield from _count_problems(config, "q_lora_rank")
    options["q_lora_rank"] = config["q_lora_rank"]
    yield from read_experts(config, options)


def describe_common_keys(settings: Config) -> Config:
    return {"q_lora_rank": settings.get("q_lora_rank")} | describe_experts(settings)


def describe_experts(settings: Config) -> Config:
    """The config keys of the experts. A dense model gets placeholder values, which no layer uses."""
    width = settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"] or 1
    pattern = settings.get("moe_layer_freq")
    return {
        "n_routed_experts": settings.get("num_moe_experts") or 2,
        "num_experts_per_tok": settings.get("moe_router_topk") or 2,
        "moe_intermediate_size": width,
        "routed_scaling_factor": float(settings.get("moe_router_topk_scaling_factor") or 1),
        "n_shared_experts": (settings.get("moe_shared_expert_intermediate_size") or 0) // width,
        "first_k_dense_replace": pattern.index(1) if pattern else settings["num_layers"],
        "n_group": settings.get("moe_router_num_groups") or 1,
        "topk_group": settings.get("moe_router_group_topk") or 1,
    }


def mlp_type_problems(config: Config) -> Iterator[str]:
    kinds = config.get("mlp_layer_types")
    if kinds is not None and (len(kinds) < config["num_hidden_layers"] or set(kinds) - {"dense", "sparse"}):
        yield "lacks dense or sparse for some layers in mlp_layer_types; restore the original"


def is_listed_as_sparse(config: Config, layer: int) -> bool:
    """Later families list the kind of each layer's MLP, which wins over `first_k_dense_replace`."""
    kinds = config.get("mlp_layer_types")
    return layer >= config["first_k_dense_replace"] if kinds is None else kinds[layer : layer + 1] == ["sparse"]


def describe_mlp_types(settings: Config) -> Config:
    pattern = settings.get("moe_layer_freq") or [0] * settings["num_layers"]
    return {"mlp_layer_types": ["sparse" if is_moe else "dense" for is_moe in pattern]}


DEEPSEEK = DECODER.variant(
    model_type="",
    class_name="",
    without=("head_dim",),
    settings={
        "kv_lora_rank": "kv_lora_rank",
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
        "n_routed_experts": "num_moe_experts",
        "num_experts_per_tok": "moe_router_topk",
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "routed_scaling_factor": "moe_router_topk_scaling_factor",
    },
    fixed={
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "mla_norm_epsilon": 1e-6,  # transformers' own for the latents, whatever rms_norm_eps is
        "moe_router_dtype": "fp32",
    },
    defaults={
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    required={"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1},
    nullable=("q_lora_rank", "n_shared_experts"),
    moe_mlp=moe_rules(),
    is_moe_layer=lambda config, layer: layer >= config["first_k_dense_replace"],
)
