"""The flags that a checkpoint stores, and the check that a run which loads it describes the same model."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.features import whole_numbers
from megatron_npu.core.transformer.activation_options import ActivationOptions
from megatron_npu.core.transformer.layer_options import LayerOptions
from megatron_npu.core.transformer.shortcut_options import ShortcutOptions
from megatron_npu.errors import CheckpointError, raise_config_problems
from megatron_npu.options import fields_by_name, flag_of_name, flags_of
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.flags import model as model_flags
from megatron_npu.training.flags.model import MODEL_DEFAULTS, MODEL_OPTIONS, architecture_of, options_in_effect
from megatron_npu.training.flags.rope import REACH_OPTIONS, ROUNDS_YARN
from megatron_npu.training.hugging_face.assets import restore_tokenizer
from megatron_npu.training.hugging_face.config import restore_model_flags
from megatron_npu.training.hugging_face.stored import read_common

# Features of Megatron or MindSpeed that our model lacks and that no shape reveals, each with its neutral value.
_UNSUPPORTED = {
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "qk_l2_norm", "no_rope_freq")),
    **dict.fromkeys(("openai_gelu", "scale_depth", "dim_model_base")),
    **dict.fromkeys(("embedding_multiplier_scale", "output_multiplier_scale", "scale_emb", "cla_share_factor"), 1),
    "dynamic_factor": 1,
}
# Their names for switches that we have under another.
_OTHER_NAMES = {
    **dict.fromkeys(("apply_layernorm_1p", "add_rmsnorm_offset"), "layernorm_zero_centered_gamma"),
    "use_glm_rope": "rotary_interleaved",
}
# Megatron lacks these flags, and computes what their defaults do.
_DEFAULT_IF_ABSENT = (
    *("noop_layers", "norm_topk_prob", "moe_router_group_score_topk"),
    *fields_by_name(ActivationOptions),
    ROUNDS_YARN,
    *("mla_rope_interleave", "mla_norm_epsilon"),
    *fields_by_name(LayerOptions),
    *fields_by_name(ShortcutOptions),
)
# In a foreign checkpoint these may mean something else, so the tensors' shapes check them instead.
_LEFT_TO_SHAPES = (
    "moe_layer_freq",
    "first_k_dense_replace",
    "moe_shared_expert_intermediate_size",
    "n_shared_experts",
    "norm_after_sublayers",
    "qk_norm_over_all_heads",
)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def plain_args(args: argparse.Namespace) -> argparse.Namespace:
    """The flags without the values that could be unpickled only by running code."""
    values = {
        name: sorted(value) if isinstance(value, set | frozenset) else value for name, value in vars(args).items()
    }
    return argparse.Namespace(**{name: value for name, value in values.items() if _is_plain(value)})


def stored_options(stored: argparse.Namespace, is_ours: bool) -> dict[str, Any]:
    """The options in effect, as far as the checkpoint tells them."""
    values = vars(plain_args(stored))
    values = {ours: values[theirs] for theirs, ours in model_flags.UPSTREAM_NAMES.items() if theirs in values} | values
    values = {name: MODEL_DEFAULTS[name] for name in _DEFAULT_IF_ABSENT} | values
    values |= {ours: True for theirs, ours in _OTHER_NAMES.items() if values.get(theirs)}
    values["output_logit_softcapping"] = values["output_logit_softcapping"] or None
    if values.get("swiglu_limit") and not is_ours:  # MindSpeed-LLM's name
        values["activation_func_clamp_value"] = values["swiglu_limit"]
    if "use_rope_scaling" in values:
        values.setdefault("rope_scaling_type", None)
    if isinstance(noops := values["noop_layers"], str):
        values["noop_layers"] = whole_numbers(noops) if noops else None
    unknown = [name for name in ("kv_channels", "ffn_hidden_size", "moe_ffn_hidden_size") if values.get(name) is None]
    if not is_ours:  # Megatron's padding of the vocabulary depends on its layout
        unknown += ["padded_vocab_size", *_LEFT_TO_SHAPES]
    return {name: x for name, x in options_in_effect(argparse.Namespace(**values)).items() if name not in unknown}


def _is_same(was: Any, now: Any) -> bool:
    """Megatron leaves some switches at None, where ours are False."""
    was, now = (list(x) if isinstance(x, tuple) else None if x is False else x for x in (was, now))
    return was == now or (type(was) is type(now) is float and math.isclose(was, now, rel_tol=1e-6))


def _describe_change(name: str, was: Any, now: Any, has_noops: bool) -> str:
    field = MODEL_OPTIONS[name]
    flag = flags_of(field)[0] + (" without --norm-topk-prob" if name == "moe_router_pre_softmax" else "")
    if isinstance(field.default, bool):
        return f"{flag} is {'not ' * (now == field.default)}given, but was {'not ' * (was == field.default)}"
    was, now = ("not given" if value is None else value for value in (was, now))
    return f"{flag}{' less --noop-layers' * (name == 'num_layers' and has_noops)} is {now}, but was {was} "


def check_architecture(
    stored_args: Any, args: argparse.Namespace, source: str, is_same_run: bool, is_ours: bool = False
) -> list[str]:
    """Refuse flags that describe another model than the stored one. Returns notes on what --finetune may change."""
    if not isinstance(stored_args, argparse.Namespace):
        return []
    # A flag that a user's program defines itself is not compared: that program gives it its meaning.
    own = {*getattr(args, "replaced_options", ()), *(name for name in _OTHER_NAMES if getattr(args, name, None))}
    told = argparse.Namespace(**{name: value for name, value in vars(stored_args).items() if name not in own})
    stored, given = stored_options(told, is_ours or is_same_run), options_in_effect(plain_args(args))
    # Options that the checkpoint lacks are filled in to make a whole model, but are not compared.
    completed = given | {name: MODEL_DEFAULTS[name] for name in _LEFT_TO_SHAPES} | stored
    was, now = (architecture_of(argparse.Namespace(**values)).settings() for values in (completed, given))
    has_noops = bool(stored["noop_layers"] or given.get("noop_layers"))
    changes = {
        name: f"{_describe_change(name, was[name], now[name], has_noops)}for {source}"
        for name in was
        if name in stored and name in now and not _is_same(was[name], now[name])
    }
    tunable = [changes.pop(name) for name in ("padded_vocab_size", *REACH_OPTIONS) if name in changes]
    problems = [f"{text}; give that model's flags" for text in changes.values()]
    problems += [
        f"{source} was trained with {flag_of_name(name)}, which is not supported, so its weights would compute "
        "something else here; load a model without it"
        for name, harmless in _UNSUPPORTED.items()
        if (getattr(stored_args, name, None) or harmless) != harmless
        and not getattr(args, name, None)  # a user's program may add it
    ]
    if stored.get("attention_output_gate") and not (is_ours or is_same_run):
        problems.append(
            f"{source} holds attention's gates in Megatron's order of rows; load it in Hugging Face's format"
        )
    if is_same_run or not args.finetune:
        advice = "give that model's flags, or start a new --save from it with --load and --finetune"
        problems += [f"{text}; {advice}" for text in tunable]
    raise_config_problems(problems)
    return tunable


def apply_stored_flags(args: argparse.Namespace, given: set[str]) -> None:
    """If the checkpoint to load began as a Hugging Face model, fill the options not in `given`. Not collective."""
    try:
        common = common_to_load(args)
    except CheckpointError:
        if args.num_layers:  # the run gets as far as loading, which reports the error on every rank
            return
        raise
    if getattr(stored := common.get("args"), "hugging_face_options", None):
        assert stored is not None
        restore_model_flags(args, stored, given)
        restore_tokenizer(args, common.get("hugging_face_files") or {})


def common_to_load(args: argparse.Namespace) -> dict[str, Any]:
    """The common state of the checkpoint that the run will load. Empty if there is none, or it is not ours."""
    with ranks.reporting("read the checkpoint"):
        folder = checkpoint_in(args.save, args.ckpt_step) or checkpoint_in(args.load, args.ckpt_step)
        return {} if folder is None else read_common(folder)


def checkpoint_in(root: str | None, step: int | None) -> Path | None:
    if root and step is not None and (chosen := folders.checkpoint_folder(root, step)).is_dir():
        return chosen
    return folders.latest_checkpoint(root)
