"""Recomputing activations in backward, with the random numbers of the first pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.rng import CudaRNGStatesTracker, get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from megatron_npu.errors import ConfigError

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "get_cuda_rng_tracker",
    "model_parallel_cuda_manual_seed",
    "recomputed_when_needed",
]


@contextlib.contextmanager
def _replaying(host: Tensor, default: Tensor, streams: dict[str, Tensor]) -> Iterator[None]:
    tracker = get_cuda_rng_tracker()
    current = tracker.get_states()
    tracker.set_states(streams)
    try:
        with device.generator_at(host, "cpu"), device.generator_at(default):
            yield
    finally:
        tracker.set_states(current)


class _Checkpoint(torch.autograd.Function):
    """The first pass runs without grad, so what a layer counts only while grad is enabled is counted once."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], anchor: Tensor, *args: Any) -> Any:
        ctx.function, kind = function, device.device_type()
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.random = (
            torch.get_rng_state(),
            device.default_generator().get_state(),
            get_cuda_rng_tracker().get_states(),
        )
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return function(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.autograd._is_checkpoint_valid():
            raise ConfigError(
                "recompute gives parameters their gradients in `.grad`; call backward(), not autograd.grad"
            )
        args = [
            other if tensor is None else tensor.detach().requires_grad_(tensor.requires_grad)
            for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        with _replaying(*ctx.random), torch.enable_grad(), torch.autocast(*ctx.autocast):
            outputs = ctx.function(*args)
        pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), grads, strict=True)
        if live := [(output, grad) for output, grad in pairs if isinstance(output, Tensor) and output.requires_grad]:
            torch.autograd.backward([output for output, _ in live], [grad for _, grad in live])
        return None, None, *(arg.grad if isinstance(arg, Tensor) else None for arg in args)


def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
    """`function(*args)`, keeping only `args` for backward."""
    if distribute_saved_activations:
        raise ConfigError("distribute_saved_activations is not supported; sequence_parallel saves the same memory")
    if not torch.is_grad_enabled():
        return function(*args)
    # The anchor keeps the function's parameters in the graph when no input needs a gradient.
    return _Checkpoint.apply(function, torch.empty(0, requires_grad=True), *args)


def recomputed_when_needed(tensor: Tensor, compute: Callable[[], Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Inside this, an op that would keep `tensor` for backward keeps `compute` instead."""
    identity = id(tensor)

    def unpack(saved: Tensor | None) -> Tensor:
        with torch.no_grad():
            return compute() if saved is None else saved

    return torch.autograd.graph.saved_tensors_hooks(lambda t: None if id(t) == identity else t.detach(), unpack)
