"""One micro-batch through one chunk of the model: the step function, the loss's scale, and the backward pass."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.pipeline_parallel.shapes import Tensors, gradient_slots, slots_of
from megatron_npu.core.tensor_parallel.random import recompute_ahead
from megatron_npu.core.utils import get_attr_wrapped_model
from megatron_npu.errors import ConfigError

LossScale = Callable[[Tensor], Tensor]


def autocast(config: Any) -> contextlib.AbstractContextManager[Any]:
    if not config.enable_autocast:
        return contextlib.nullcontext()
    return torch.autocast(device.device_type(), config.autocast_dtype or config.params_dtype)


def run_step_function(
    step_function: Callable[..., Any], data_iterator: Any, model: Any, inputs: Tensors, config: Any, recompute: Any
) -> tuple[Any, Callable[..., Any]]:
    set_input_tensor = None
    with contextlib.suppress(RuntimeError):  # a model without a pipeline needs none
        set_input_tensor = get_attr_wrapped_model(model, "set_input_tensor")
    if set_input_tensor:
        set_input_tensor(list(inputs))
    elif any(tensor is not None for tensor in inputs):
        raise ConfigError("a model on a later pipeline stage needs a method set_input_tensor(tensors); add one")
    with autocast(config):
        return step_function(data_iterator, model, *(() if recompute is None else (recompute,)))


def loss_and_report(
    output: Any, loss_func: Callable[..., Any], config: Any, num_microbatches: int
) -> tuple[Tensor, Tensor | int, Any]:
    """The loss to differentiate, not yet scaled; its number of tokens (0 if not counted); and the report."""
    loss, *count, report = loss_func(output)
    if config.calculate_per_token_loss:
        if not count:
            raise ConfigError("calculate_per_token_loss needs a loss function that also returns its tokens")
        return loss, count[0], report
    if count:
        loss = loss / torch.as_tensor(count[0]).clamp(min=1)
    # Gradients are averaged over the context ranks too, but each of those holds only its part of one loss.
    share = parallel_state.get_context_parallel_world_size() / num_microbatches
    return loss * share, count[0] if count else 0, report


def router_loss_scale(config: Any, scale_loss: LossScale | None, num_microbatches: int) -> Tensor:
    one = torch.ones((), device=device.current_device())
    return (scale_loss(one) if scale_loss else one) / (1 if config.calculate_per_token_loss else num_microbatches)


def as_leaves(received: Tensors) -> list[Tensor | None]:
    slots = gradient_slots(slots_of(received))
    return [x.requires_grad_() if x is not None and slot else x for x, slot in zip(received, slots, strict=True)]


def as_if_sent(tensors: Tensors) -> list[Tensor | None]:
    """For the next stage on the same rank: copies without a graph, which it may treat as it would a message."""
    return [None if x is None else x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


class _Join(torch.autograd.Function):
    """A scalar root for several outputs. Its backward gives them the gradients that are in the list by then."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()  # so that each is freed once used
        return None, *gradients


class OutputGraph:
    """Holds the graph behind a stage's outputs, and not their data, which lives on only if autograd has saved it."""

    def __init__(self, outputs: Tensors) -> None:
        tracked = {index: x for index, x in enumerate(outputs) if x is not None and x.requires_grad}
        self._indices = list(tracked)
        self._gradients: list[Tensor | None] = []
        self._root = _Join.apply(self._gradients, *tracked.values()) if tracked else None

    def recompute_ahead(self) -> None:
        if self._root is not None:
            recompute_ahead(self._root)

    def backward(self, gradients: list[Tensor | None]) -> None:
        """One autograd call for all outputs. Empties the list."""
        self._gradients += [gradients[index] for index in self._indices]
        gradients.clear()
        if self._root is not None:
            self._root.backward(torch.empty_like(self._root))


def take_gradients(inputs: Tensors) -> list[Tensor | None]:
    """Zeros for an input that nothing reached, so that both stages count the same messages."""
    gradients: list[Tensor | None] = []
    for tensor in inputs:
        if tensor is None or not tensor.requires_grad:
            gradients.append(None)
        else:
            gradients.append(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)
            tensor.grad = None  # the model may still hold its input
    return gradients
