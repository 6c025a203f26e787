"""The helpers of Megatron's `core.utils` that our own code uses too. The others come from `compat`."""

import functools
import math
from typing import Any

import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.compat.sharded_state import *  # noqa: F403
from megatron_npu.core.compat.stragglers import *  # noqa: F403
from megatron_npu.core.compat.utils import *  # noqa: F403
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.parameters.sharding import Initializer


def init_method_normal(sigma: float) -> Initializer:
    return functools.partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int, multiplier: float = 2.0) -> Initializer:
    return init_method_normal(sigma / math.sqrt(multiplier * num_layers))


def get_attr_wrapped_model(model: Any, attr: str, allow_none: bool = True, return_model_obj: bool = False) -> Any:
    """An attribute of the outermost wrapper that has it; wrappers keep their model in `module`."""
    while not hasattr(model, attr) or (not allow_none and getattr(model, attr) is None):
        if not hasattr(model, "module"):
            raise RuntimeError(f"neither the model nor any of its wrappers has `{attr}`")
        model = model.module
    return model if return_model_obj else getattr(model, attr)


def get_model_config(model: torch.nn.Module) -> Any:
    return get_attr_wrapped_model(model, "config", allow_none=False)


def get_model_type(model: torch.nn.Module) -> Any:
    return get_attr_wrapped_model(model, "model_type")


def get_batch_on_this_cp_rank(batch: dict[str, Any]) -> dict[str, Any]:
    """This rank's positions of each tensor [b, s, ...], and its rows of an `attention_mask` [b, 1, s, s]."""
    group = parallel_state.get_group("cp")
    return {
        name: own_positions(value, 2 if name == "attention_mask" else 1, group)
        if isinstance(value, torch.Tensor) and value.dim() > 1
        else value
        for name, value in batch.items()
    }
