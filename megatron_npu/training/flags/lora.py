"""The options for LoRA's files. Those of the adapters themselves are `LoraConfig`'s."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.lora import LoraConfig
from megatron_npu.errors import ConfigError, named
from megatron_npu.options import fields_by_name, flag_of_name, option


@dataclasses.dataclass
class LoraFlags:
    lora_ckpt_filter: bool = option(False, "Leave the frozen weights out of checkpoints, which then name their base.")
    lora_load: str | None = option(
        None,
        "Adapters to load onto the model of --load: ours, peft's or MindSpeed-LLM's. Without --lora-target-modules, "
        "they are merged into its weights.",
        path=True,
    )
    lora_base: str | None = option(None, "Where the base of a checkpoint of adapters is, if it has moved.", path=True)
    lora_fusion: bool = option(False, "The adapters' products always add in place.", inert=True)


_FIELDS = fields_by_name(LoraConfig, LoraFlags)


def _as_flag(name: str) -> Any:
    return dataclasses.field(default=_FIELDS[name].default, metadata=_FIELDS[name].metadata)


@dataclasses.dataclass(kw_only=True)
class LoraKeys:
    """For the section `model` of `fsdp2`."""

    lora_target_modules: list[str] | None = _as_flag("lora_target_modules")  # noqa: RUF009
    lora_r: int = _as_flag("lora_r")
    lora_alpha: float = _as_flag("lora_alpha")
    lora_ckpt_filter: bool = _as_flag("lora_ckpt_filter")
    lora_load: str | None = option(
        None, "Adapters to load, saved by fsdp2 or by peft. Without lora_target_modules, they are merged.", path=True
    )
    lora_fusion: bool = _as_flag("lora_fusion")

    def lora_config(self) -> LoraConfig | None:
        return LoraConfig(self.lora_target_modules, self.lora_r, self.lora_alpha) if self.lora_target_modules else None


LORA_KEY_NAMES = {flag_of_name(name): f"model.{name}" for name in fields_by_name(LoraKeys)}
LORA_KEY_NAMES["--lora-base"] = "model.model_name_or_path"


def lora_notices(values: argparse.Namespace | LoraKeys) -> Iterator[str]:
    names = (
        name for name in ("lora_r", "lora_alpha", "lora_ckpt_filter") if getattr(values, name) != _FIELDS[name].default
    )
    if not values.lora_target_modules and (given := ", ".join(named(flag_of_name(name)) for name in names)):
        yield f"all weights are trained in spite of {given}; LoRA needs {named('--lora-target-modules')}"


def check_lora_flags(args: argparse.Namespace) -> None:
    if args.lora_load and not args.load:
        raise ConfigError("--lora-load needs a base model for its adapters; give the base as --load")
    args.notices.extend(lora_notices(args))
