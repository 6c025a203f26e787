"""The experts' two grouped matmuls, forward and backward, in steps that a caller can put transfers between."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.transformer.activation import Activation


@dataclasses.dataclass(frozen=True)
class ExpertWeight:
    parameter: Tensor
    matrices: Callable[[Tensor], Tensor]  # views the parameter, or its gradient, as [experts, in, out]


@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows sorted by expert, for a run of the local experts."""

    experts: slice
    groups: RowGroups


@dataclasses.dataclass(frozen=True)
class ExpertKernel:
    """Rows are [n, hidden] and probs [n, 1]. Nothing here uses autograd."""

    fc1: ExpertWeight
    fc2: ExpertWeight
    activation: Activation
    products: GroupedProducts
    fused: bool = False  # weight gradients go to main_grad, not to autograd
    probs_on_input: bool = False

    @property
    def parameters(self) -> tuple[Tensor, Tensor]:
        return self.fc1.parameter, self.fc2.parameter

    def weighted_input(self, rows: Tensor, probs: Tensor | None) -> Tensor:
        return (rows * probs).to(rows.dtype) if self.probs_on_input and probs is not None else rows

    def expand(self, rows: Tensor, probs: Tensor | None, batch: Batch) -> Tensor:
        return self.products.forward(self.weighted_input(rows, probs), _matrices(self.fc1, batch), batch.groups)

    def contract(self, hidden: Tensor, probs: Tensor | None, batch: Batch) -> Tensor:
        activated = self.activation(hidden, None if self.probs_on_input else probs)
        return self.products.forward(activated, _matrices(self.fc2, batch), batch.groups)


def _matrices(weight: ExpertWeight, batch: Batch) -> Tensor:
    return weight.matrices(weight.parameter.detach())[batch.experts]


class ExpertBackward:
    """One backward pass over any number of batches. Weight gradients wait until `flush`, to fill a gap."""

    def __init__(self, kernel: ExpertKernel, wanted: tuple[bool, bool]) -> None:
        self.kernel = kernel
        sink = main_grad_of if kernel.fused else torch.zeros_like
        self.sinks = [sink(p) if is_wanted else None for p, is_wanted in zip(kernel.parameters, wanted, strict=True)]
        self.deferred: list[tuple[Tensor, Tensor, Tensor, Batch]] = []

    def _defer(self, weight: ExpertWeight, sink: Tensor | None, inputs: Tensor, grad: Tensor, batch: Batch) -> None:
        if sink is not None:
            self.deferred.append((weight.matrices(sink)[batch.experts], inputs, grad, batch))

    def input_grads(
        self, grad: Tensor, rows: Tensor, hidden: Tensor, probs: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the rows and of their probs."""
        kernel = self.kernel
        grad_activated = kernel.products.input_grad(grad, _matrices(kernel.fc2, batch), batch.groups)
        weights = None if kernel.probs_on_input else probs
        grad_hidden, grad_probs, activated = kernel.activation.backward(grad_activated, hidden, weights)
        assert activated is not None
        del grad_activated
        grad_rows = kernel.products.input_grad(grad_hidden, _matrices(kernel.fc1, batch), batch.groups)
        if kernel.probs_on_input and probs is not None:
            grad_probs = (grad_rows * rows).sum(-1, keepdim=True, dtype=probs.dtype)
            grad_rows.mul_(probs.to(grad_rows.dtype))
        self._defer(kernel.fc1, self.sinks[0], kernel.weighted_input(rows, probs), grad_hidden, batch)
        self._defer(kernel.fc2, self.sinks[1], activated, grad, batch)
        return grad_rows, grad_probs

    def flush(self) -> None:
        while self.deferred:
            total, inputs, grad, batch = self.deferred.pop()
            self.kernel.products.add_weight_grad_(total, inputs, grad, batch.groups)

    def finish(self) -> list[Tensor | None]:
        """What autograd gets for the two weights."""
        self.flush()
        return [
            grad_after_fusion(parameter) if self.kernel.fused and sink is not None else sink
            for parameter, sink in zip(self.kernel.parameters, self.sinks, strict=True)
        ]


class _Experts(torch.autograd.Function):
    """Keeps the rows and fc1's output; the activation is computed again."""

    @staticmethod
    def forward(
        ctx: Any, kernel: ExpertKernel, batch: Batch, rows: Tensor, probs: Tensor | None, *weights: Tensor
    ) -> Tensor:
        hidden = kernel.expand(rows, probs, batch)
        ctx.kernel, ctx.batch = kernel, batch
        ctx.save_for_backward(rows, hidden, probs, *weights)
        return kernel.contract(hidden, probs, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, hidden, probs, *_ = ctx.saved_tensors
        backward = ExpertBackward(ctx.kernel, ctx.needs_input_grad[-2:])
        grad_rows, grad_probs = backward.input_grads(grad.contiguous(), rows, hidden, probs, ctx.batch)
        return None, None, grad_rows, grad_probs, *backward.finish()


def run_experts(kernel: ExpertKernel, rows: Tensor, groups: RowGroups, probs: Tensor | None) -> Tensor:
    """All local experts on rows sorted by expert, with autograd."""
    probs = None if probs is None else probs.reshape(-1, 1)
    return _Experts.apply(kernel, Batch(slice(None), groups), rows.contiguous(), probs, *kernel.parameters)
