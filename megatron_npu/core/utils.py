"""Small helpers that programs written for Megatron import."""

import functools
import math
from typing import Any

import torch

from megatron_npu.core.sharding import Initializer


def init_method_normal(sigma: float) -> Initializer:
    return functools.partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Initializer:
    return init_method_normal(sigma / math.sqrt(2.0 * num_layers))


def get_attr_wrapped_model(model: Any, attr: str, allow_none: bool = True, return_model_obj: bool = False) -> Any:
    """An attribute of the outermost wrapper that has it; wrappers keep their model in `module`."""
    while not hasattr(model, attr) or (not allow_none and getattr(model, attr) is None):
        if not hasattr(model, "module"):
            raise RuntimeError(f"neither the model nor any of its wrappers has `{attr}`")
        model = model.module
    return model if return_model_obj else getattr(model, attr)


def get_model_config(model: torch.nn.Module) -> Any:
    return get_attr_wrapped_model(model, "config", allow_none=False)
