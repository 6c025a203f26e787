"""Which tensors of a Hugging Face model make up each of ours."""

import dataclasses

from megatron_npu.core.models.mixers import Attention, LatentAttention
from megatron_npu.core.models.mlps import DenseMLP, MoE


@dataclasses.dataclass(frozen=True)
class Rule:
    """One of our tensors, as the rows of some of theirs. Sizes are named by attributes of the block's kind,
    or outside the blocks by those of the Architecture.

    With `{expert}` in their names, ours has a further first axis that counts the experts.
    """

    ours: str
    theirs: dict[str, str]  # each name, and its rows
    other_axes: tuple[str, ...] = ()
    groups: str | None = None  # their rows are interleaved: each tensor's first group, then each one's second
    when: str | None = None  # the tensor exists only if this is true
    unless: str | None = None


_HIDDEN = ("hidden_size",)
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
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


def moe_rules(theirs: str = "mlp", names: tuple[str, ...] = _PROJECTIONS) -> tuple[Rule, ...]:
    return (
        *_linear("mlp.router", {f"{theirs}.gate": "num_moe_experts"}, "hidden_size"),
        *_mlp("mlp.experts.experts", f"{theirs}.experts.{{expert}}", names, "moe_ffn_hidden_size"),
    )


_QKV = {"self_attn.q_proj": "query_width", "self_attn.k_proj": "key_width", "self_attn.v_proj": "key_width"}

EVERY_LAYER = (
    Rule("input_layernorm.weight", {"input_layernorm.weight": "hidden_size"}),
    Rule("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": "hidden_size"}),
)
_ATTENTION = (
    *_linear("self_attention.linear_qkv", _QKV, "hidden_size", "add_qkv_bias", "num_query_groups"),
    Rule("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "kv_channels"}, when="qk_layernorm"),
    Rule("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "kv_channels"}, when="qk_layernorm"),
    *_linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "query_width", "add_bias_linear"),
)
_LATENT_ATTENTION = (
    *_only_with(
        "q_lora_rank",
        *_linear("self_attention.linear_q_down_proj", {"self_attn.q_a_proj": "q_lora_rank"}, "hidden_size"),
        Rule("self_attention.q_layernorm.weight", {"self_attn.q_a_layernorm.weight": "q_lora_rank"}),
        *_linear("self_attention.linear_q_up_proj", {"self_attn.q_b_proj": "query_width"}, "q_lora_rank"),
    ),
    Rule(
        "self_attention.linear_q_proj.weight", {"self_attn.q_proj.weight": "query_width"}, _HIDDEN, unless="q_lora_rank"
    ),
    *_linear("self_attention.linear_kv_down_proj", {"self_attn.kv_a_proj_with_mqa": "compressed_width"}, "hidden_size"),
    Rule("self_attention.kv_layernorm.weight", {"self_attn.kv_a_layernorm.weight": "kv_lora_rank"}),
    *_linear("self_attention.linear_kv_up_proj", {"self_attn.kv_b_proj": "expanded_width"}, "kv_lora_rank"),
    *_linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "value_width"),
)
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"
_BESIDE_EXPERTS = (
    Rule(
        "mlp.router.expert_bias",
        {"mlp.gate.e_score_correction_bias": "num_moe_experts"},
        when="moe_router_enable_expert_bias",
    ),
    *_only_with(_SHARED_WIDTH, *_mlp("mlp.shared_experts", "mlp.shared_experts", _PROJECTIONS, _SHARED_WIDTH)),
)
# An MTP layer is one more layer of theirs, with these beside the usual tensors, and with copies of two others.
AROUND_MTP_LAYER = (
    Rule("enorm.weight", {"enorm.weight": "hidden_size"}),
    Rule("hnorm.weight", {"hnorm.weight": "hidden_size"}),
    *_linear("eh_proj", {"eh_proj": "hidden_size"}, "twice_hidden_size"),
    Rule("final_layernorm.weight", {"shared_head.norm.weight": "hidden_size"}),
)
MTP_COPIES = {"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": OUTPUT}
_DENSE_MLP = _mlp("mlp", "mlp", _PROJECTIONS, "ffn_hidden_size", "add_bias_linear")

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
# The rules of each kind of block. For MoE, a family's `moe_mlp` comes before them.
RULES_OF_KIND = {Attention: _ATTENTION, LatentAttention: _LATENT_ATTENTION, DenseMLP: _DENSE_MLP, MoE: _BESIDE_EXPERTS}
