"""The flags, the tokenizer and the timers of the present run, for the callbacks that `pretrain` is given."""

import argparse
from typing import Any

from megatron_npu.core.timers import Timers
from megatron_npu.errors import ConfigError

_run: dict[str, Any] = {}


def _what_scripts_read(args: argparse.Namespace) -> dict[str, Any]:
    """Copies of Megatron's `pretrain_gpt.py` read these from `args`, though they have no flag here that sets them."""
    return {
        "check_for_spiky_loss": False,
        "create_attention_mask_in_dataloader": getattr(args, "reset_attention_mask", False),
        "fp16_lm_cross_entropy": False,
        "fp8_param_gather": False,
        "heterogeneous_layers_config_path": None,
        "mmap_bin_files": True,
        "num_dataset_builder_threads": 1,
        "record_memory_history": False,
        "s3_cache_path": None,
        "transformer_impl": "local",
        "use_legacy_models": False,
        "use_rope_scaling": getattr(args, "rope_scaling_type", None) == "llama3",
        "yaml_cfg": None,
    }


def set_global_variables(args: argparse.Namespace, tokenizer: Any) -> None:
    for name, value in _what_scripts_read(args).items():
        vars(args).setdefault(name, value)
    timers = Timers(getattr(args, "timing_log_level", 0), getattr(args, "timing_log_option", "minmax"))
    _run.update(args=args, tokenizer=tokenizer, timers=timers)


def _get(name: str) -> Any:
    if name not in _run:
        raise ConfigError(f"get_{name}() works only once `pretrain` has started; call it from one of the callbacks")
    return _run[name]


def get_args() -> argparse.Namespace:
    return _get("args")


def get_tokenizer() -> Any:
    return _get("tokenizer")


def get_timers() -> Timers:
    """For your own sections: the loop times its phases without these, and prints none of them."""
    return _get("timers")
