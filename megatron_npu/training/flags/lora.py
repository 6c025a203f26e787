"""The options for LoRA's files. Those of the adapters themselves are `LoraConfig`'s."""

import argparse
import dataclasses

from megatron_npu.core.lora import LoraConfig
from megatron_npu.errors import ConfigError
from megatron_npu.options import flags_of, option, options_of


@dataclasses.dataclass
class LoraFlags:
    lora_ckpt_filter: bool = option(False, "Leave the frozen weights out of checkpoints, which then name their base.")
    lora_load: str | None = option(
        None,
        "Adapters to lay over --load: ours, peft's or MindSpeed-LLM's. Without targets, they are merged.",
        path=True,
    )
    lora_base: str | None = option(None, "Where the base of a checkpoint of adapters is, if it has moved.", path=True)
    lora_fusion: bool = option(False, "The adapters' products always add in place.", inert=True)


def check_lora_flags(args: argparse.Namespace) -> None:
    if args.lora_load and not args.load:
        raise ConfigError("--lora-load lays adapters over a model; give that as --load")
    needing_targets = ("lora_r", "lora_alpha", "lora_ckpt_filter")
    fields = (field for field, _ in options_of(LoraConfig, LoraFlags) if field.name in needing_targets)
    given = [flags_of(field)[0] for field in fields if getattr(args, field.name) != field.default]
    if given and not args.lora_target_modules:
        args.notices.append(f"all weights are trained in spite of {', '.join(given)}; LoRA needs --lora-target-modules")
