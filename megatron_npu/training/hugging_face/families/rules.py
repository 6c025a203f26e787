"""Which tensors of a Hugging Face model make up each of ours.

In the families' files, "ours" is a tensor or a name in this package's model, and "theirs" one in Hugging Face's files.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.mixers import Attention, LatentAttention
from megatron_npu.core.models.mlps import DenseMLP, MoE
from megatron_npu.core.transformer.shortcut_options import router_width

# A number, or the name of an attribute of the block's kind, its layer or the Architecture, or of one of that one's
# other options. A function gets an object that has all these attributes.
Size = int | str | Callable[[Any], Any]


class Fused(NamedTuple):
    """The rows of a tensor of theirs that holds several sections, such as queries, keys and values."""

    sections: tuple[Size, ...]
    groups: Size = 1  # the sections are interleaved: the first group of each, then the second, ...


@dataclasses.dataclass(frozen=True)
class Rule:
    """One of our tensors, as the rows of some of theirs. Each of theirs belongs to one of ours.

    With `{expert}` in their names, or `is_stacked`, ours has a further first axis that counts the experts.
    """

    ours: str
    theirs: Mapping[str, Size | Fused]  # each name, and its rows; if empty, there is no such tensor
    other_axes: tuple[Size, ...] = ()
    groups: Size | None = None  # ours interleaves the sections: the first group of each, then the second, ...
    when: Size | None = None  # the rule holds only if this is true
    unless: Size | None = None
    order: tuple[int, ...] | None = None  # our order of the sections, which are counted through all their tensors
    is_stacked: bool = False  # theirs has the axis of experts too
    is_transposed: bool = False  # theirs has the last two axes swapped


class Part(NamedTuple):
    """A layer, or a block in it. The rules of its kind apply, with these pieces of their names replaced."""

    kind: Any
    ours: Mapping[str, str] = {}
    theirs: Mapping[str, str] = {}


def standard_parts(layer: LayerKind) -> tuple[Part, ...]:
    return Part(layer), Part(layer.mixer), Part(layer.mlp)


@dataclasses.dataclass(frozen=True)
class MtpNames:
    """Where a family keeps its MTP layers. In a prefix, {depth} counts from 0, and {number} from the layer count."""

    key: str | None  # the config's count of them
    prefix: str  # of `rules` and `copies`
    layer_prefix: str  # of the transformer layer inside
    rules: tuple[Rule, ...]  # for the tensors around that layer
    copies: Mapping[str, str]  # the tensors that are repeated here, each with the name of its original
    most: int | None = None  # the most MTP layers that these names can express
    moe_mlp: tuple[Rule, ...] = ()  # if the experts are named otherwise than the decoder's


_HIDDEN = ("hidden_size",)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

OUTSIDE_LAYERS = (
    Rule("embedding.word_embeddings.weight", {EMBEDDING: "padded_vocab_size"}, _HIDDEN),
    Rule("decoder.final_layernorm.weight", {"model.norm.weight": "hidden_size"}),
    Rule("output_layer.weight", {OUTPUT: "padded_vocab_size"}, _HIDDEN, when="untie_embeddings_and_output_weights"),
)


def linear(
    ours: str,
    theirs: Mapping[str, Size | Fused],
    inputs: Size,
    bias: Size | None = None,
    groups: Size | None = None,
    **more: Any,
) -> tuple[Rule, ...]:
    weights, biases = ({f"{name}.{kind}": rows for name, rows in theirs.items()} for kind in ("weight", "bias"))
    weight = Rule(f"{ours}.weight", weights, (inputs,), groups, **more)
    return (weight, Rule(f"{ours}.bias", biases, (), groups, bias, **more)) if bias else (weight,)


def mlp(ours: str, theirs: str, names: tuple[str, ...], width: str, bias: str | None = None) -> tuple[Rule, ...]:
    gate, up, down = (f"{theirs}.{name}" for name in names)
    return (
        *linear(f"{ours}.linear_fc1", {gate: width, up: width}, "hidden_size", bias),
        *linear(f"{ours}.linear_fc2", {down: "hidden_size"}, width, bias),
    )


def layer_norms(**theirs: str) -> tuple[Rule, ...]:
    """Their name for each of our norms of the residual stream."""
    return tuple(Rule(f"{ours}.weight", {f"{name}.weight": "hidden_size"}) for ours, name in theirs.items())


def only_with(condition: Size, *rules: Rule) -> tuple[Rule, ...]:
    return tuple(dataclasses.replace(rule, when=condition) for rule in rules)


def moe_rules(theirs: str = "mlp", names: tuple[str, ...] = PROJECTIONS) -> tuple[Rule, ...]:
    return (
        *linear("mlp.router", {f"{theirs}.gate": router_width}, "hidden_size"),
        *mlp("mlp.experts.experts", f"{theirs}.experts.{{expert}}", names, "moe_ffn_hidden_size"),
    )


_QKV = {"self_attn.q_proj": "gated_query_width", "self_attn.k_proj": "key_width", "self_attn.v_proj": "key_width"}

EVERY_LAYER = layer_norms(input_layernorm="input_layernorm", pre_mlp_layernorm="post_attention_layernorm")
_ATTENTION = (
    *linear("self_attention.linear_qkv", _QKV, "hidden_size", "add_qkv_bias", "num_query_groups"),
    Rule("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "kv_channels"}, when="qk_layernorm"),
    Rule("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "kv_channels"}, when="qk_layernorm"),
    *only_with(
        "qk_norm_over_all_heads",
        Rule("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "query_width"}),
        Rule("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "key_width"}),
    ),
    Rule("self_attention.core_attention.sinks", {"self_attn.sinks": "num_attention_heads"}, when="has_sinks"),
    *linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "query_width", "add_bias_linear"),
)
_LATENT_ATTENTION = (
    *only_with(
        "q_lora_rank",
        *linear("self_attention.linear_q_down_proj", {"self_attn.q_a_proj": "q_lora_rank"}, "hidden_size"),
        Rule("self_attention.q_layernorm.weight", {"self_attn.q_a_layernorm.weight": "q_lora_rank"}),
        *linear("self_attention.linear_q_up_proj", {"self_attn.q_b_proj": "query_width"}, "q_lora_rank"),
    ),
    Rule(
        "self_attention.linear_q_proj.weight", {"self_attn.q_proj.weight": "query_width"}, _HIDDEN, unless="q_lora_rank"
    ),
    *linear("self_attention.linear_kv_down_proj", {"self_attn.kv_a_proj_with_mqa": "compressed_width"}, "hidden_size"),
    Rule("self_attention.kv_layernorm.weight", {"self_attn.kv_a_layernorm.weight": "kv_lora_rank"}),
    *linear("self_attention.linear_kv_up_proj", {"self_attn.kv_b_proj": "expanded_width"}, "kv_lora_rank"),
    *linear("self_attention.linear_proj", {"self_attn.o_proj": "hidden_size"}, "value_width"),
)
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"
_BESIDE_EXPERTS = (
    Rule(
        "mlp.router.expert_bias",
        {"mlp.gate.e_score_correction_bias": router_width},
        when="moe_router_enable_expert_bias",
    ),
    *only_with(_SHARED_WIDTH, *mlp("mlp.shared_experts", "mlp.shared_experts", PROJECTIONS, _SHARED_WIDTH)),
    Rule(
        "mlp.shared_experts.gate_weight",
        {"mlp.shared_expert_gate.weight": 1},
        _HIDDEN,
        when=lambda moe: moe.shared_expert_gate and moe.moe_shared_expert_intermediate_size,
    ),
)
# An MTP layer is one more layer of theirs, with these beside the usual tensors, and with copies of two others.
AROUND_MTP_LAYER = (
    Rule("enorm.weight", {"enorm.weight": "hidden_size"}),
    Rule("hnorm.weight", {"hnorm.weight": "hidden_size"}),
    *linear("eh_proj", {"eh_proj": "hidden_size"}, "twice_hidden_size"),
    Rule("final_layernorm.weight", {"shared_head.norm.weight": "hidden_size"}),
)
MTP_AFTER_LAYERS = MtpNames(
    key="num_nextn_predict_layers",
    prefix="model.layers.{number}.",
    layer_prefix="model.layers.{number}.",
    rules=AROUND_MTP_LAYER,
    copies={"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": OUTPUT},
)
_DENSE_MLP = mlp("mlp", "mlp", PROJECTIONS, "ffn_hidden_size", "add_bias_linear")

# How transformers 5 holds any family's experts in memory, and saves them with save_original_format=False.
STACKED_MOE_MLP = (
    *linear("mlp.router", {"mlp.gate": router_width}, "hidden_size"),
    Rule(
        "mlp.experts.experts.linear_fc1.weight",
        {"mlp.experts.gate_up_proj": "gated_expert_width"},
        _HIDDEN,
        is_stacked=True,
    ),
    Rule(
        "mlp.experts.experts.linear_fc2.weight",
        {"mlp.experts.down_proj": "hidden_size"},
        ("moe_ffn_hidden_size",),
        is_stacked=True,
    ),
)
# A subclass has the rules of its base too. For MoE, a family's `moe_mlp` adds the router and the experts.
RULES_OF_KIND: dict[type, tuple[Rule, ...]] = {
    Architecture: OUTSIDE_LAYERS,
    LayerKind: EVERY_LAYER,
    Attention: _ATTENTION,
    LatentAttention: _LATENT_ATTENTION,
    DenseMLP: _DENSE_MLP,
    MoE: _BESIDE_EXPERTS,
}
