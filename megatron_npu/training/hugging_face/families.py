"""One declaration for each family of models: its config keys and its tensors. Both directions read it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from megatron_npu.training.hugging_face.architecture import Architecture

Config = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    """One of our tensors, as the rows of some of theirs. Sizes are named by attributes of Architecture.

    With `{expert}` in their names, ours has a further first axis that counts the experts.
    """

    ours: str
    theirs: dict[str, str]  # each name, and its rows
    other_axes: tuple[str, ...] = ()
    groups: str | None = None  # the tensors take turns, with their rows for one group each time
    when: str | None = None  # the tensor exists only if this is true


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    settings: dict[str, str]  # config key: option
    fixed: dict[str, Any]  # options that the family decides
    defaults: Config  # what a key means when it is left out
    moe_mlp: tuple[Rule, ...] = ()
    opposites: dict[str, str] = dataclasses.field(default_factory=dict)  # config key: the option that negates it
    required: Config = dataclasses.field(default_factory=dict)  # keys of which we support only this value
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # other spelling: config key
    is_moe_layer: Callable[[Config, int], bool] = lambda config, layer: False
    describe_dense_layers: Callable[[list[int]], Config] = lambda layers: {}
    has_window: Callable[[Config], bool] = lambda config: False
    nullable: tuple[str, ...] = ()  # keys whose null is a value, and does not mean the default
    # For keys that are no option's plain value: add their options and yield what we cannot do; and the way back.
    read_more: Callable[[Config, dict[str, Any]], Iterable[str]] = lambda config, options: ()
    describe_more: Callable[[Architecture], Config] = lambda architecture: {}


_HIDDEN = ("hidden_size",)
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

OUTSIDE_LAYERS = (
    Rule("embedding.word_embeddings.weight", {EMBEDDING: "padded_vocab_size"}, _HIDDEN),
    Rule("decoder.final_layernorm.weight", {"model.norm.weight": "hidden_size"}),
    Rule("output_layer.weight", {OUTPUT: "padded_vocab_size"}, _HIDDEN, when="untie_embeddings_and_output_weights"),
)


def _linear(
    ours: str, theirs: dict[str, str], inputs: str, bias: str | None = None, groups: str | None = None
) -> tuple[Rule, ...]:
    weights, biases = ({f"{name}.{kind}": rows for name, rows in theirs.items()} for kind in ("weight", "bias"))
    weight = Rule(f"{ours}.weight", weights, (inputs,), groups)
    return (weight, Rule(f"{ours}.bias", biases, (), groups, bias)) if bias else (weight,)


def _mlp(ours: str, theirs: str, names: tuple[str, ...], width: str, bias: str | None = None) -> tuple[Rule, ...]:
    gate, up, down = (f"{theirs}.{name}" for name in names)
    return (
        *_linear(f"{ours}.linear_fc1", {gate: width, up: width}, "hidden_size", bias),
        *_linear(f"{ours}.linear_fc2", {down: "hidden_size"}, width, bias),
    )


def _only_with(condition: str, *rules: Rule) -> tuple[Rule, ...]:
    return tuple(dataclasses.replace(rule, when=condition) for rule in rules)


def moe_rules(theirs: str, names: tuple[str, ...]) -> tuple[Rule, ...]:
    return (
        *_linear("mlp.router", {f"{theirs}.gate": "num_moe_experts"}, "hidden_size"),
        *_mlp("mlp.experts.experts", f"{theirs}.experts.{{expert}}", names, "moe_ffn_hidden_size"),
    )


PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_QKV = {"self_attn.q_proj": "query_width", "self_attn.k_proj": "key_width", "self_attn.v_proj": "key_width"}

EVERY_LAYER = (
    Rule("input_layernorm.weight", {"input_layernorm.weight": "hidden_size"}),
    Rule("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": "hidden_size"}),
)
ATTENTION = (
    *_linear("self_attention.linear_qkv", _QKV, "hidden_size", "add_qkv_bias", "num_query_groups"),
    Rule("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "kv_channels"}, when="qk_layernorm"),
    Rule("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "kv_channels"}, when="qk_layernorm"),
    *_linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "query_width", "add_bias_linear"),
)
LATENT_ATTENTION = (
    *_only_with(
        "q_lora_rank",
        *_linear("self_attention.linear_q_down_proj", {"self_attn.q_a_proj": "q_lora_rank"}, "hidden_size"),
        Rule("self_attention.q_layernorm.weight", {"self_attn.q_a_layernorm.weight": "q_lora_rank"}),
        *_linear("self_attention.linear_q_up_proj", {"self_attn.q_b_proj": "query_width"}, "q_lora_rank"),
    ),
    *_only_with(
        "lacks_query_latent",
        *_linear("self_attention.linear_q_proj", {"self_attn.q_proj": "query_width"}, "hidden_size"),
    ),
    *_linear("self_attention.linear_kv_down_proj", {"self_attn.kv_a_proj_with_mqa": "compressed_width"}, "hidden_size"),
    Rule("self_attention.kv_layernorm.weight", {"self_attn.kv_a_layernorm.weight": "kv_lora_rank"}),
    *_linear("self_attention.linear_kv_up_proj", {"self_attn.kv_b_proj": "expanded_width"}, "kv_lora_rank"),
    *_linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "value_width"),
)
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"
BESIDE_EXPERTS = (
    Rule(
        "mlp.router.expert_bias",
        {"mlp.gate.e_score_correction_bias": "num_moe_experts"},
        when="moe_router_enable_expert_bias",
    ),
    *_only_with(_SHARED_WIDTH, *_mlp("mlp.shared_experts", "mlp.shared_experts", PROJECTIONS, _SHARED_WIDTH)),
)
# An MTP layer is one more layer of theirs, with these beside the usual tensors, and with copies of two others.
AROUND_MTP_LAYER = (
    Rule("enorm.weight", {"enorm.weight": "hidden_size"}),
    Rule("hnorm.weight", {"hnorm.weight": "hidden_size"}),
    *_linear("eh_proj", {"eh_proj": "hidden_size"}, "twice_hidden_size"),
    Rule("final_layernorm.weight", {"shared_head.norm.weight": "hidden_size"}),
)
MTP_COPIES = {"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": OUTPUT}
DENSE_MLP = _mlp("mlp", "mlp", PROJECTIONS, "ffn_hidden_size", "add_bias_linear")

# How transformers 5 holds any family's experts in memory, and saves them with save_original_format=False.
STACKED_EXPERTS = "mlp.experts.gate_up_proj"
STACKED_MOE_MLP = (
    *_linear("mlp.router", {"mlp.gate": "num_moe_experts"}, "hidden_size"),
    Rule(
        "mlp.experts.experts.linear_fc1.weight", {STACKED_EXPERTS: "num_moe_experts"}, ("gated_expert_width", *_HIDDEN)
    ),
    Rule(
        "mlp.experts.experts.linear_fc2.weight",
        {"mlp.experts.down_proj": "num_moe_experts"},
        (*_HIDDEN, "moe_ffn_hidden_size"),
    ),
)

SETTINGS = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "vocab_size": "padded_vocab_size",
    "rms_norm_eps": "layernorm_epsilon",
    "rope_theta": "rotary_base",
    "max_position_embeddings": "max_position_embeddings",
    "attention_dropout": "attention_dropout",
}
FIXED = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "position_embedding_type": "rope",
    "group_query_attention": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
}
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 32768,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
}
TIED = {"tie_word_embeddings": "untie_embeddings_and_output_weights"}
REQUIRED = {"hidden_act": "silu", "partial_rotary_factor": 1.0, "is_causal": True, "per_layer_config": {}}


def _has_window(config: Config) -> bool:
    return config.get("sliding_window") is not None


def _uses_window(config: Config) -> bool:
    return bool(config.get("use_sliding_window")) and config.get("sliding_window", 4096) is not None


def _later_layers_use_window(config: Config) -> bool:
    if config.get("layer_types"):
        return set(config["layer_types"]) != {"full_attention"}
    return _uses_window(config) and config.get("max_window_layers", 28) < config["num_hidden_layers"]


def _is_sparse(config: Config, layer: int) -> bool:
    is_listed = layer in (config.get("mlp_only_layers") or ())
    return not is_listed and (layer + 1) % config.get("decoder_sparse_step", 1) == 0


# A model trained from scratch is exported as the first family that can express it.
FAMILIES = (
    Family(
        "llama",
        "LlamaForCausalLM",
        SETTINGS | {"attention_bias": "add_bias_linear", "mlp_bias": "add_bias_linear"},
        FIXED,
        DEFAULTS | {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
        opposites=TIED,
        required=REQUIRED,
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        SETTINGS,
        FIXED | {"add_qkv_bias": True},
        DEFAULTS,
        opposites=TIED,
        required=REQUIRED,
        has_window=_later_layers_use_window,
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        SETTINGS,
        FIXED | {"qk_layernorm": True},
        DEFAULTS | {"head_dim": 128},
        opposites=TIED,
        required=REQUIRED | {"attention_bias": False},
        has_window=_later_layers_use_window,
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        SETTINGS
        | {
            "num_experts": "num_moe_experts",
            "num_experts_per_tok": "moe_router_topk",
            "moe_intermediate_size": "moe_ffn_hidden_size",
        },
        FIXED | {"qk_layernorm": True},
        DEFAULTS | {"num_experts_per_tok": 8, "norm_topk_prob": False},
        moe_mlp=moe_rules("mlp", PROJECTIONS),
        opposites=TIED | {"norm_topk_prob": "moe_router_pre_softmax"},
        required=REQUIRED | {"attention_bias": False},
        aliases={"num_local_experts": "num_experts"},
        is_moe_layer=_is_sparse,
        describe_dense_layers=lambda layers: {"decoder_sparse_step": 1, "mlp_only_layers": layers},
        has_window=_uses_window,
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        SETTINGS | {"num_local_experts": "num_moe_experts", "num_experts_per_tok": "moe_router_topk"},
        FIXED,
        DEFAULTS
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072, "num_experts_per_tok": 2},
        moe_mlp=moe_rules("block_sparse_moe", ("w1", "w3", "w2")),
        opposites=TIED,
        required=REQUIRED,
        is_moe_layer=lambda config, layer: True,
        has_window=_has_window,
    ),
)
