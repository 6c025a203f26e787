"""What `--spec MODULE NAME` stands for."""

import argparse
import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import flag_of_name
from megatron_npu.training.flags.other_models import OTHER_MODELS

_MINDSPEED = "mindspeed_llm.tasks.models.spec."


@dataclasses.dataclass(frozen=True)
class KnownSpec:
    """One of MindSpeed-LLM's specs. Here options decide what a layer is, so a spec only sets and checks them."""

    needs: Mapping[str, bool]  # options that must be set, or must not be
    implies: Callable[[argparse.Namespace], Mapping[str, Any]] = lambda args: {}  # from the flags as they are typed
    switches: tuple[str, ...] = ()  # flags that have no effect without a spec that lists them
    unread: Callable[[argparse.Namespace], Mapping[str, str]] = lambda args: {}  # ignored switches, and when


def _if_set(switch: str, implied: str) -> Callable[[argparse.Namespace], Mapping[str, Any]]:
    return lambda args: {implied: True} if getattr(args, switch) else {}


def _idle_expert_bias(args: argparse.Namespace) -> Mapping[str, str]:
    is_softmax = args.moe_router_score_function == "softmax"
    return {"moe_router_enable_expert_bias": "with a softmax router"} if is_softmax else {}


_GROUPED, _LATENT = {"multi_latent_attention": False}, {"multi_latent_attention": True}
KNOWN_SPECS = {
    "bailing_spec": KnownSpec(_GROUPED),
    "deepseek_spec": KnownSpec(_LATENT),
    "gemma2_spec": KnownSpec(_GROUPED, _if_set("post_norm", "norm_after_sublayers"), switches=("post_norm",)),
    "longcat_spec": KnownSpec(_LATENT, lambda args: {"moe_shortcut": True}),
    "minimax_spec": KnownSpec(_GROUPED, _if_set("qk_layernorm", "qk_norm_over_all_heads"), unread=_idle_expert_bias),
    "qwen2_moe_spec": KnownSpec(_GROUPED),
    "qwen3_next_spec": KnownSpec(_GROUPED, lambda args: {"attention_output_gate": True}),
    "qwen3_spec": KnownSpec(_GROUPED),
}


def _known_spec(args: argparse.Namespace) -> KnownSpec | None:
    words = getattr(args, "spec", None) or []
    is_theirs = len(words) == 2 and words[0].startswith(_MINDSPEED) and words[1] == "layer_spec"
    return KNOWN_SPECS.get(words[0].removeprefix(_MINDSPEED)) if is_theirs else None


def settle_spec(args: argparse.Namespace, typed: set[str]) -> set[str]:
    """Set the options that the spec decides. Returns the options that a loaded model's flags must not fill."""
    spec, typed = _known_spec(args) or KnownSpec({}), set(typed)
    own = getattr(args, "replaced_options", {}).keys()  # a program's own flags are for it to act on
    for owner, other in KNOWN_SPECS.items():
        for name in other.switches:
            if name in typed - own and name not in spec.switches and not names_custom_spec(args):
                setattr(args, name, False)
                typed.remove(name)
                args.parse_notices.append(
                    f"{flag_of_name(name)} does nothing without --spec {_MINDSPEED}{owner} layer_spec, as in "
                    "MindSpeed-LLM"
                )
    for name, when in spec.unread(args).items():
        if name in typed:
            setattr(args, name, False)
            typed.remove(name)
            args.parse_notices.append(
                f"under this --spec, {flag_of_name(name)} does nothing {when}, as in MindSpeed-LLM; a Hugging Face "
                "model's config still decides on it"
            )
    vars(args).update(implied := spec.implies(args))
    return typed | set(implied)


def names_custom_spec(args: argparse.Namespace) -> bool:
    """Whether --spec names a module of the user's own. The module is not imported."""
    words = getattr(args, "spec", None) or []
    return len(words) == 2 and not words[0].startswith(_MINDSPEED)


def custom_layer_spec(args: argparse.Namespace) -> ModuleSpec | TransformerBlockSubmodules | None:
    """None if the layers are the standard ones."""
    if not (words := getattr(args, "spec", None)) or list(words) == ["local"]:
        return None
    typed = f"--spec {' '.join(words)}"
    if len(words) != 2:
        raise ConfigError(f"{typed} is not a module and a name in it; write --spec my_package.layers layer_spec")
    module, name = words
    if not names_custom_spec(args):
        for other in OTHER_MODELS:
            if module.removeprefix(_MINDSPEED) in other.specs:
                raise ConfigError(f"{typed}: {other.refusal()}")
        if (known := _known_spec(args)) is None:
            raise ConfigError(
                f"{typed} is not supported; of MindSpeed-LLM's specs there are the layer_spec of "
                f"{', '.join(KNOWN_SPECS)}, or name a module of your own"
            )
        raise_config_problems(
            f"{typed} needs {flag_of_name(name)}; add that flag"
            if is_needed
            else f"{typed} cannot be combined with {flag_of_name(name)}; drop one of them"
            for name, is_needed in known.needs.items()
            if bool(getattr(args, name)) != is_needed
        )
        return None
    try:
        spec = getattr(importlib.import_module(module), name, None)
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"{typed} cannot be imported ({error}); put its folder on PYTHONPATH") from error
    if not isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        found = "nothing" if spec is None else f"a {type(spec).__name__}"
        raise ConfigError(f"{typed} names {found}; name a ModuleSpec of megatron_npu.core.transformer")
    return spec
