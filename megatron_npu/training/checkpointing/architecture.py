"""The flags that a checkpoint stores, and those among them that a run which loads it must repeat."""

import argparse
import math
from typing import Any

import torch

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import flags_of, options_of
from megatron_npu.training.arguments import OPTION_GROUPS
from megatron_npu.training.hugging_face.architecture import LATENT_OPTIONS
from megatron_npu.training.rope_flags import SCALING_OPTIONS, rope_translations

# Most of these change no tensor's shape, so that the weights would load, and compute something else.
_ALWAYS = (
    *("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "ffn_hidden_size"),
    *("normalization", "layernorm_epsilon", "qk_layernorm", "swiglu", "add_bias_linear", "add_qkv_bias"),
    *("position_embedding_type", "untie_embeddings_and_output_weights", "num_moe_experts"),
    *("multi_latent_attention", "mtp_num_layers"),
)
_WITH_EXPERTS = (
    *("moe_ffn_hidden_size", "moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax"),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
    *("moe_router_enable_expert_bias", "shared_expert_gate", "moe_apply_probs_on_input", "moe_router_group_score_topk"),
)
_WITH_ROPE = ("rotary_percent",)
# Training for a longer context changes these on purpose.
_ROPE_REACH = ("rotary_base", "rotary_seq_len_interpolation_factor", "rope_scaling_type")
# What Megatron or MindSpeed can compute, and our model cannot.
_LACKING = (
    *("rotary_interleaved", "apply_layernorm_1p", "squared_relu", "geglu"),
    *("apply_residual_connection_post_layernorm", "window_size", "sliding_window"),
)
_UPSTREAM_NAMES = {"num_experts": "num_moe_experts", "norm_epsilon": "layernorm_epsilon"}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def plain_args(args: argparse.Namespace) -> argparse.Namespace:
    """Without what could be loaded only by running code."""
    values = {
        name: sorted(value) if isinstance(value, set | frozenset) else value for name, value in vars(args).items()
    }
    return argparse.Namespace(**{name: value for name, value in values.items() if _is_plain(value)})


def _in_effect(args: argparse.Namespace) -> dict[str, Any]:
    """The values with one spelling for each meaning. What a foreign checkpoint does not say is left out."""
    values = vars(plain_args(args))
    values = {ours: values[theirs] for theirs, ours in _UPSTREAM_NAMES.items() if theirs in values} | values
    if (noop := values.get("noop_layers")) and values.get("num_layers"):
        values["num_layers"] -= len(set(noop.split(",") if isinstance(noop, str) else noop))
    if values.get("group_query_attention") is False:
        values["num_query_groups"] = values.get("num_attention_heads")
    elif values.get("group_query_attention"):
        values["num_query_groups"] = values.get("num_query_groups") or 1
    if values.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    values |= rope_translations(argparse.Namespace(**values))
    if "use_rope_scaling" in values:
        values.setdefault("rope_scaling_type", None)
    values.update({name: tuple(values[name]) for name in ("long_factor", "short_factor") if values.get(name)})
    if values.get("multi_latent_attention"):
        values.pop("kv_channels", None)  # unused
        values.setdefault("mla_rope_interleave", True)
        if epsilon := values.get("mla_norm_epsilon") or values.get("layernorm_epsilon"):
            values["mla_norm_epsilon"] = epsilon
    if chosen := values.get("moe_router_group_topk"):
        counted = values.get("moe_router_group_score_topk") or values.get("moe_router_topk", 0) // chosen
        values["moe_router_group_score_topk"] = counted
    else:
        values.pop("moe_router_group_score_topk", None)
    if values.get("add_bias_linear"):
        values["add_qkv_bias"] = True
    is_renormalised = values.get("norm_topk_prob") and values.get("moe_router_topk") != 1
    if is_renormalised or values.get("moe_router_score_function") == "sigmoid":
        values["moe_router_pre_softmax"] = False
    if "moe_router_topk_scaling_factor" in values:
        values["moe_router_topk_scaling_factor"] = values["moe_router_topk_scaling_factor"] or 1.0
    for derived in ("kv_channels", "ffn_hidden_size", "moe_ffn_hidden_size", "num_query_groups"):
        if values.get(derived) is None:
            values.pop(derived, None)
    return values


def _differences(stored: dict[str, Any], given: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    fields = {field.name: field for group in OPTION_GROUPS for field, _ in options_of(group)}
    found = []
    for name in (name for name in names if name in stored and name in given and name in fields):
        was, now, field = stored[name], given[name], fields[name]
        if was == now or not (was or now) or (type(was) is type(now) is float and math.isclose(was, now, rel_tol=1e-6)):
            continue
        flag = flags_of(field)[0] + (" without --norm-topk-prob" if name == "moe_router_pre_softmax" else "")
        if isinstance(field.default, bool):
            found.append(f"{flag} is {'not ' * (now == field.default)}given, but was {'not ' * (was == field.default)}")
        else:
            was, now = ("not given" if value is None else value for value in (was, now))
            less = " less --noop-layers" if name == "num_layers" and (stored | given).get("noop_layers") else ""
            found.append(f"{flag}{less} is {now}, but was {was} ")
    return found


def check_architecture(
    stored_args: Any, args: argparse.Namespace, source: str, is_same_run: bool, is_ours: bool = False
) -> list[str]:
    """Refuse flags that describe another model than the stored one. Returns notes on what --finetune may change."""
    if not isinstance(stored_args, argparse.Namespace):
        return []
    stored, given = _in_effect(stored_args), _in_effect(args)
    fixed: tuple[str, ...] = _ALWAYS
    # Megatron's padding depends on its layout.
    tunable: tuple[str, ...] = ("padded_vocab_size",) if is_same_run or is_ours else ()
    if stored.get("num_moe_experts") and given["num_moe_experts"]:
        fixed += _WITH_EXPERTS
        fixed = tuple(name for name in fixed if name != "ffn_hidden_size")  # unused, or else shown by the shapes
    if is_latent := stored.get("multi_latent_attention") and given.get("multi_latent_attention"):
        fixed += LATENT_OPTIONS
    if is_latent or given["position_embedding_type"] == "rope":
        fixed += _WITH_ROPE
        tunable += _ROPE_REACH + SCALING_OPTIONS.get(stored.get("rope_scaling_type", ""), ())
    problems = [f"{text}for {source}; give that model's flags" for text in _differences(stored, given, fixed)]
    problems += [
        f"{source} was trained with --{name.replace('_', '-')}, which is not supported, so its weights would compute "
        "something else here; load a model without it"
        for name in _LACKING
        if stored.get(name) and not given.get(name)  # a user's program may add the flag, and the model for it
    ]
    changes = [f"{text}for {source}" for text in _differences(stored, given, tunable)]
    if is_same_run or not args.finetune:
        advice = "give that model's flags, or start a new --save from it with --load and --finetune"
        problems += [f"{text}; {advice}" for text in changes]
    raise_config_problems(problems)
    return changes
