"""Writes what a module was built with into `config.config_logger_dir`, so that two runs can be compared."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_npu.core.runtime import collectives
from megatron_npu.errors import ConfigError


def get_config_logger_path(config: Any) -> str:
    return getattr(config, "config_logger_dir", "")


def has_config_logger_enabled(config: Any) -> bool:
    return bool(get_config_logger_path(config))


def _plain(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Only what JSON can hold, with no addresses, which would differ from run to run."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if id(value) in outer:
        return "..."
    inner = functools.partial(_plain, outer=(*outer, id(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype)}
    if isinstance(value, functools.partial):
        return {"function": inner(value.func), "args": inner(value.args), **inner(value.keywords)}
    has_own_text = type(value).__repr__ is not object.__repr__
    return getattr(value, "__qualname__", None) or (str(value) if has_own_text else type(value).__qualname__)


def log_config_to_disk(config: Any, dict_data: Mapping[str, Any], prefix: str = "") -> None:
    """Write `PREFIX.rank_R.iterN.json`, with the first N that is free. `dict_data` may be a method's `locals()`."""
    if not has_config_logger_enabled(config):
        raise ConfigError("log_config_to_disk needs a folder; set config_logger_dir")
    folder, data = Path(get_config_logger_path(config)), dict(dict_data)
    if (owner := data.pop("self", None)) is not None:
        prefix = prefix or type(owner).__name__
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{prefix}.rank_{collectives.world().rank}.iter{count}.json" for count in itertools.count())
    next(path for path in paths if not path.exists()).write_text(json.dumps(_plain(data), indent=1))
