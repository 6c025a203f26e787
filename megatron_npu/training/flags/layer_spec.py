"""What `--spec MODULE NAME` stands for."""

import argparse
import importlib

from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron_npu.errors import ConfigError

_MINDSPEED = "mindspeed_llm.tasks.models.spec."
_IS_LATENT = {"qwen3_spec": False, "deepseek_spec": True}  # MindSpeed-LLM's specs that are our standard layer


def names_custom_spec(args: argparse.Namespace) -> bool:
    """Without importing it."""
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
        is_latent = _IS_LATENT.get(module.removeprefix(_MINDSPEED))
        if is_latent is None or name != "layer_spec":
            raise ConfigError(
                f"{typed} is not supported; of MindSpeed-LLM's specs there are the layer_spec of "
                f"{' and '.join(_IS_LATENT)}, or name a module of your own"
            )
        if is_latent != args.multi_latent_attention:
            relation, fix = ("needs", "set that") if is_latent else ("cannot be combined with", "drop one of them")
            raise ConfigError(f"{typed} {relation} --multi-latent-attention; {fix}")
        return None
    try:
        spec = getattr(importlib.import_module(module), name, None)
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"{typed} cannot be imported ({error}); put its folder on PYTHONPATH") from error
    if not isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        found = "nothing" if spec is None else f"a {type(spec).__name__}"
        raise ConfigError(f"{typed} names {found}; name a ModuleSpec of megatron_npu.core.transformer")
    return spec
