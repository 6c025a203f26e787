"""Small helpers that programs written for Megatron import."""

import functools
import logging
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import collectives, parallel_state
from megatron_npu.core.context_parallel import own_positions
from megatron_npu.core.dist_checkpointing.mapping import ReplicaId, ShardedTensor
from megatron_npu.core.sharded_module import ModuleWrapper
from megatron_npu.core.sharding import Initializer
from megatron_npu.core.stragglers import StragglerDetector as StragglerDetector
from megatron_npu.core.versions import get_te_version as get_te_version
from megatron_npu.core.versions import get_torch_version as get_torch_version
from megatron_npu.core.versions import is_te_min_version as is_te_min_version
from megatron_npu.core.versions import is_torch_min_version as is_torch_min_version
from megatron_npu.errors import ConfigError


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise ConfigError(f"{numerator} is not divisible by {denominator}")


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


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


def unwrap_model(model: Any, module_instances: Any = None) -> Any:
    """A model, or each of a list, without its wrappers: by default ours and torch's DistributedDataParallel."""
    if isinstance(model, list):
        return [unwrap_model(chunk, module_instances) for chunk in model]
    while isinstance(model, module_instances or (ModuleWrapper, torch.nn.parallel.DistributedDataParallel)):
        model = model.module
    return model


def get_batch_on_this_cp_rank(batch: dict[str, Any]) -> dict[str, Any]:
    """This rank's positions of each tensor [b, s, ...], and its rows of an `attention_mask` [b, 1, s, s]."""
    group = parallel_state.get_group("cp")
    return {
        name: own_positions(value, 2 if name == "attention_mask" else 1, group)
        if isinstance(value, torch.Tensor) and value.dim() > 1
        else value
        for name, value in batch.items()
    }


def deprecate_inference_params(inference_context: Any, inference_params: Any) -> Any:
    """Whichever of the two was given."""
    if inference_context is None and inference_params is not None:
        warnings.warn("pass `inference_context`; `inference_params` is its older name", stacklevel=2)
        return inference_params
    return inference_context


def log_single_rank(logger: logging.Logger, *args: Any, rank: int = 0, **kwargs: Any) -> None:
    if collectives.world().rank == rank:
        logger.log(*args, **kwargs)


def _without_base(tensor: Tensor) -> Tensor:
    alone = tensor.new_empty(0)
    alone.data = tensor.data
    return alone


class _Viewless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _without_base(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def make_viewless_tensor(inp: Tensor, requires_grad: bool, keep_graph: bool) -> Tensor:
    """The same memory in a tensor that is no view, so that replacing its `data` lets go of that memory."""
    if inp._base is None:
        return inp
    return _Viewless.apply(inp) if keep_graph else _without_base(inp).requires_grad_(requires_grad)


def make_sharded_tensor_for_checkpoint(
    tensor: Tensor, key: str, prepend_offsets: tuple = (), replica_id: ReplicaId | None = None, **kwargs: Any
) -> ShardedTensor:
    """For a tensor that every tensor- and data-parallel rank holds whole."""
    if replica_id is None:
        replica_id = (0, parallel_state.get_group("tp").rank, parallel_state.get_group("dp-cp").rank)
    return ShardedTensor.from_rank_offsets(
        key, tensor, *prepend_offsets, replica_id=replica_id, prepend_axis_num=len(prepend_offsets), **kwargs
    )


def make_tp_sharded_tensor_for_checkpoint(
    tensor: Tensor,
    key: str,
    tp_axis: int = 0,
    replica_id: ReplicaId | None = None,
    prepend_offsets: tuple = (),
    **kwargs: Any,
) -> ShardedTensor:
    """For a tensor that the tensor-parallel ranks split evenly along `tp_axis`."""
    group, prepended = parallel_state.get_group("tp"), len(prepend_offsets)
    if replica_id is None:
        replica_id = (0, 0, parallel_state.get_group("dp-cp").rank)
    offsets = (*prepend_offsets, (prepended + tp_axis, group.rank, group.size))
    return ShardedTensor.from_rank_offsets(
        key, tensor, *offsets, replica_id=replica_id, prepend_axis_num=prepended, **kwargs
    )
