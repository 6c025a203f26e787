"""The flags and the tokenizer of the present run, for the callbacks that `pretrain` is given."""

import argparse
from typing import Any

from megatron_npu.errors import ConfigError

_run: dict[str, Any] = {}


def set_global_variables(args: argparse.Namespace, tokenizer: Any) -> None:
    _run.update(args=args, tokenizer=tokenizer)


def _get(name: str) -> Any:
    if name not in _run:
        raise ConfigError(f"get_{name}() works only once `pretrain` has started; call it from one of the callbacks")
    return _run[name]


def get_args() -> argparse.Namespace:
    return _get("args")


def get_tokenizer() -> Any:
    return _get("tokenizer")
