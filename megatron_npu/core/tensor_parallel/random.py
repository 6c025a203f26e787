"""Recomputing activations in backward, with the random numbers of the first pass."""

import contextlib
import heapq
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.runtime.rng import (  # noqa: F401 (Megatron has these in this module)
    CudaRNGStatesTracker,
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
    model_parallel_cuda_manual_seed,
)
from megatron_npu.core.tensor_parallel.saved_tensors import autocast_state, first_pass, second_pass
from megatron_npu.errors import ConfigError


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


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _recompute(ctx: Any) -> tuple[list[Any], tuple[Any, ...]]:
    """The inputs and outputs of a second pass, with a graph between them."""
    args = [
        other if tensor is None else tensor.detach().requires_grad_(tensor.requires_grad)
        for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
    ]
    with _replaying(*ctx.random), torch.enable_grad(), torch.autocast(*ctx.autocast), second_pass():
        return args, _as_tuple(ctx.function(*args))


class _Checkpoint(torch.autograd.Function):
    """The first pass runs without grad, so what a layer counts only while grad is enabled is counted once."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], anchor: Tensor, *args: Any) -> Any:
        ctx.function, ctx.autocast = function, autocast_state()
        ctx.random = (
            torch.get_rng_state(),
            device.default_generator().get_state(),
            get_cuda_rng_tracker().get_states(),
        )
        ctx.recomputed = None
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        with first_pass():
            return function(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.autograd._is_checkpoint_valid():
            raise ConfigError(
                "recompute gives parameters their gradients in `.grad`; call backward(), not autograd.grad"
            )
        (args, outputs), ctx.recomputed = ctx.recomputed or _recompute(ctx), None
        pairs = zip(outputs, grads, strict=True)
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


def recompute_ahead(root: Tensor) -> None:
    """Runs the recomputation that a backward pass from `root` would need first, before any gradient has arrived."""
    queue: list[tuple[int, int, Any]] = [(0, 0, root.grad_fn)] if root.grad_fn else []
    seen = set()
    while queue:  # the newest node first, as autograd goes
        *_, node = heapq.heappop(queue)
        if getattr(node, "_forward_cls", None) is _Checkpoint:
            # An input that `CheckpointWithoutOutput` has emptied comes back only with a gradient.
            if all(x is None or x.untyped_storage().nbytes() or not x.numel() for x in node.saved_tensors):
                node.recomputed = node.recomputed or _recompute(node)
            return
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                heapq.heappush(queue, (-earlier._sequence_nr(), len(seen), earlier))


class CheckpointWithoutOutput:
    """Recompute that also frees the function's outputs, though later ops have saved them. One object for each call."""

    def __init__(self) -> None:
        self._outputs: dict[int, Tensor] = {}

    def checkpoint(self, run_function: Callable[..., Any], *args: Any) -> Any:
        outputs = checkpoint(run_function, False, *args)
        inputs = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, Tensor)}
        # An output that is a view of an input shares the memory from which it is recomputed.
        self._outputs = {
            index: output
            for index, output in enumerate(_as_tuple(outputs))
            if isinstance(output, Tensor) and output.grad_fn and output.untyped_storage().data_ptr() not in inputs
        }
        return outputs

    def discard_output_and_register_recompute(self, hook_tensor: Tensor) -> None:
        """Free the outputs now, and fill them again once `hook_tensor`, which comes after their uses, has its gradient.

        Nothing may read them in between.
        """
        outputs, self._outputs = self._outputs, {}
        if not outputs or not hook_tensor.requires_grad:
            return
        ctx: Any = next(iter(outputs.values())).grad_fn
        storages = {index: output.untyped_storage() for index, output in outputs.items()}
        for storage in storages.values():
            storage.resize_(0)

        def refill(_: Tensor) -> None:
            if storages:
                ctx.recomputed = _recompute(ctx)
            while storages:  # through the storage, so that autograd sees no change to what it has saved
                index, storage = storages.popitem()
                fresh = ctx.recomputed[1][index].untyped_storage()
                storage.resize_(fresh.nbytes())
                storage.copy_(fresh)

        hook_tensor.register_hook(refill)
