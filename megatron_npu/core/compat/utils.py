"""Version checks, and the other helpers of Megatron's `core.utils` that only its programs use."""

import logging
import warnings
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from megatron_npu.core.dist_checkpointing.sharded_module import ModuleWrapper
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import ConfigError


def get_torch_version() -> Version:
    return Version(str(torch.__version__))


def is_torch_min_version(version: str, check_equality: bool = True) -> bool:
    """A build's label, such as `+cpu`, does not count."""
    ours = Version(get_torch_version().public)
    return ours >= Version(version) if check_equality else ours > Version(version)


def get_te_version() -> None:
    """No layer uses Transformer Engine, even where it is installed."""


def is_te_min_version(version: str, check_equality: bool = True) -> bool:
    """Always False, so that callers take their path without Transformer Engine."""
    return False


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise ConfigError(f"{numerator} is not divisible by {denominator}")


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def unwrap_model(model: Any, module_instances: Any = None) -> Any:
    """A model, or each of a list, without its wrappers: by default ours and torch's DistributedDataParallel."""
    if isinstance(model, list):
        return [unwrap_model(chunk, module_instances) for chunk in model]
    while isinstance(model, module_instances or (ModuleWrapper, torch.nn.parallel.DistributedDataParallel)):
        model = model.module
    return model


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
