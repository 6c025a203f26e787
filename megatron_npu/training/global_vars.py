"""The flags, the tokenizer and the timers of the present run, for the callbacks that `pretrain` is given."""

import argparse
from typing import Any

from megatron_npu.core.timers import Timers
from megatron_npu.errors import ConfigError

_run: dict[str, Any] = {}


def set_global_variables(args: argparse.Namespace, tokenizer: Any) -> None:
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
    """For your own sections: the loop neither starts nor prints any."""
    return _get("timers")
