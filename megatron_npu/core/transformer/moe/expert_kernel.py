"""The experts' two grouped matmuls, forward and backward, in steps that a caller can put transfers between."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue, queue_for
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.core.tensor_parallel.saved_tensors import saved_as
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.moe.grouped_bias import GroupedBias, membership


@dataclasses.dataclass(frozen=True)
class ExpertWeight:
    parameter: Tensor
    matrices: Callable[[Tensor], Tensor]  # views the parameter, or its gradient, as [experts, in, out]
    adapter: LowRank | None = None  # [experts, r, in] and [experts, out, r]
    bias: GroupedBias | None = None

    @functools.cached_property
    def factors(self) -> tuple["ExpertWeight", ...]:
        """A and B, if there is an adapter."""
        return tuple(ExpertWeight(x, lambda stack: stack.mT) for x in self.adapter[:2]) if self.adapter else ()


@dataclasses.dataclass(frozen=True)
class Batch:
    """A range of the local experts, and how many of the sorted rows each of them has."""

    experts: slice
    groups: RowGroups


@dataclasses.dataclass(frozen=True)
class ExpertKernel:
    """Rows are [n, hidden] and probs [n, 1]. Nothing here uses autograd.

    The probs multiply the activation, which is narrower than the output, and so they multiply fc2's bias too.
    """

    fc1: ExpertWeight
    fc2: ExpertWeight
    activation: Activation
    products: GroupedProducts
    fused: bool = False  # weight gradients go to main_grad, not to autograd
    probs_on_input: bool = False

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        parts = (self.fc1, self.fc2, *self.fc1.factors, *self.fc2.factors, self.fc1.bias, self.fc2.bias)
        return tuple(part.parameter for part in parts if part is not None)

    @property
    def backward_needs_rows(self) -> bool:
        return self.probs_on_input or self.fc1.parameter.requires_grad or self.fc1.adapter is not None

    def after_a(self, weight: ExpertWeight, inputs: Tensor, batch: Batch) -> Tensor:
        """The scaled output of the adapter's A, [n, r]. It is cheap, so backward recomputes it."""
        assert weight.adapter is not None
        product = self.products.plain().forward(inputs, _matrices(weight.factors[0], batch), batch.groups)
        return product.mul_(weight.adapter.scale)

    def _project(
        self, weight: ExpertWeight, inputs: Tensor, batch: Batch, bias_weights: Tensor | None = None
    ) -> Tensor:
        output = self.products.forward(inputs, _matrices(weight, batch), batch.groups)
        if weight.adapter is not None:
            after_a, b = self.after_a(weight, inputs, batch), _matrices(weight.factors[1], batch)
            self.products.plain().add_forward_(output, after_a, b, batch.groups)
        if weight.bias is not None:
            weight.bias.add_to_(output, membership(batch.groups, output), bias_weights, batch.experts)
        return output

    def weighted_input(self, rows: Tensor, probs: Tensor | None) -> Tensor:
        return (rows * probs).to(rows.dtype) if self.probs_on_input and probs is not None else rows

    def expand(self, rows: Tensor, probs: Tensor | None, batch: Batch) -> Tensor:
        inputs = self.weighted_input(saved_as("expert_fc1", rows), probs)
        return saved_as("moe_act", self._project(self.fc1, inputs, batch))

    def contract(self, hidden: Tensor, probs: Tensor | None, batch: Batch) -> Tensor:
        weights = None if self.probs_on_input else probs
        return self._project(self.fc2, self.activation(hidden, weights), batch, weights)


def _matrices(weight: ExpertWeight, batch: Batch) -> Tensor:
    return weight.matrices(weight.parameter.detach())[batch.experts]


def _add_weight_grad(
    products: GroupedProducts, total: Tensor, inputs: Callable[[], Tensor], grad: Tensor, batch: Batch
) -> None:
    products.add_weight_grad_(total, inputs(), grad, batch.groups)


class ExpertBackward:
    """One backward pass over any number of batches. Weight gradients are deferred until `flush`, to hide a transfer.

    If the pipeline schedule is deferring weight gradients, they go to the schedule's queue instead, and run later.
    """

    def __init__(self, kernel: ExpertKernel, wanted: Sequence[bool]) -> None:
        """`wanted` says which of the kernel's parameters need a gradient."""
        self.kernel, self._own_queue = kernel, WeightGradientQueue()
        self._queues = {id(parameter): queue_for(parameter) for parameter in kernel.parameters}
        self._sinks = {
            id(p): self._sink(p) for p, is_wanted in zip(kernel.parameters, wanted, strict=True) if is_wanted
        }

    def _sink(self, parameter: Tensor) -> Tensor:
        if self.kernel.fused:
            return main_grad_of(parameter)
        goes_to_autograd = self._queues[id(parameter)] is None
        return torch.zeros_like(parameter) if goes_to_autograd else parameter.main_grad  # type: ignore[attr-defined]

    def _input_grad(self, weight: ExpertWeight, grad: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The gradient of a projection's input, and that of the output of its adapter's A."""
        products = self.kernel.products
        grad_inputs = products.input_grad(grad, _matrices(weight, batch), batch.groups)
        if weight.adapter is None:
            return grad_inputs, None
        a, b = (_matrices(factor, batch) for factor in weight.factors)
        grad_after_a = products.plain().input_grad(grad, b, batch.groups).mul_(weight.adapter.scale)
        products.plain().add_forward_(grad_inputs, grad_after_a, a.mT, batch.groups)
        return grad_inputs, grad_after_a

    def _defer(
        self, weight: ExpertWeight, inputs: Tensor, grad: Tensor, grad_after_a: Tensor | None, batch: Batch
    ) -> None:
        work: list[tuple[ExpertWeight, Callable[[], Tensor], Tensor]] = [(weight, lambda: inputs, grad)]
        if grad_after_a is not None:
            (a, b), after_a = weight.factors, functools.partial(self.kernel.after_a, weight, inputs, batch)
            work += [(a, lambda: inputs, grad_after_a), (b, after_a, grad)]
        for each, its_inputs, its_grad in work:
            if (sink := self._sinks.get(id(each.parameter))) is None:
                continue
            total = each.matrices(sink)[batch.experts]
            products = self.kernel.products if each is weight else self.kernel.products.plain()
            add = functools.partial(_add_weight_grad, products, total, its_inputs, its_grad, batch)
            self._enqueue(each.parameter, add)

    def _enqueue(self, parameter: Tensor, work: Callable[[], None]) -> None:
        if (queue := self._queues[id(parameter)]) is None:
            self._own_queue.add(work)
        else:
            queue.add(work, parameter)

    def _through_biases(
        self, grad_hidden: Tensor, grad: Tensor, probs: Tensor | None, grad_probs: Tensor | None, batch: Batch
    ) -> None:
        """Defers the biases' gradients, and adds to `grad_probs` what comes through fc2's."""
        first, second, members = self.kernel.fc1.bias, self.kernel.fc2.bias, membership(batch.groups, grad)
        if second is not None and grad_probs is not None:
            second.add_weights_grad_(grad_probs, grad, members, batch.experts)
        for bias, its_grad, weights in ((first, grad_hidden, None), (second, grad, probs)):
            if bias is not None and (sink := self._sinks.get(id(bias.parameter))) is not None:
                add = functools.partial(bias.add_grad_, sink, its_grad, members, weights, batch.experts)
                self._enqueue(bias.parameter, add)

    def input_grads(
        self, grad: Tensor, rows: Tensor | None, hidden: Tensor, probs: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the rows and of their probs. `rows` may be None unless `backward_needs_rows`."""
        kernel = self.kernel
        grad_activated, grad_after_a2 = self._input_grad(kernel.fc2, grad, batch)
        weights = None if kernel.probs_on_input else probs
        grad_hidden, grad_probs, activated = kernel.activation.backward(grad_activated, hidden, weights)
        assert activated is not None
        del grad_activated
        if kernel.fc1.bias or kernel.fc2.bias:
            self._through_biases(grad_hidden, grad, weights, grad_probs, batch)
        grad_rows, grad_after_a1 = self._input_grad(kernel.fc1, grad_hidden, batch)
        if rows is not None:
            if kernel.probs_on_input and probs is not None:
                grad_probs = (grad_rows * rows).sum(-1, keepdim=True, dtype=probs.dtype)
                grad_rows.mul_(probs.to(grad_rows.dtype))
            self._defer(kernel.fc1, kernel.weighted_input(rows, probs), grad_hidden, grad_after_a1, batch)
        self._defer(kernel.fc2, activated, grad, grad_after_a2, batch)
        return grad_rows, grad_probs

    def flush(self) -> None:
        self._own_queue.run_all()

    def _for_autograd(self, parameter: Tensor) -> Tensor | None:
        if id(parameter) not in self._sinks or self._queues[id(parameter)] is not None:
            return None
        return grad_after_fusion(parameter) if self.kernel.fused else self._sinks[id(parameter)]

    def finish(self) -> list[Tensor | None]:
        """What autograd gets for the kernel's parameters."""
        self.flush()
        return [self._for_autograd(parameter) for parameter in self.kernel.parameters]


class _Experts(torch.autograd.Function):
    """Saves the rows and fc1's output. Backward recomputes the activation."""

    @staticmethod
    def forward(
        ctx: Any, kernel: ExpertKernel, batch: Batch, rows: Tensor, probs: Tensor | None, *weights: Tensor
    ) -> Tensor:
        hidden = kernel.expand(rows, probs, batch)
        ctx.kernel, ctx.batch = kernel, batch
        ctx.save_for_backward(rows if kernel.backward_needs_rows else None, hidden, probs, *weights)
        return kernel.contract(hidden, probs, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, hidden, probs, *_ = ctx.saved_tensors
        backward = ExpertBackward(ctx.kernel, ctx.needs_input_grad[4:])
        grad_rows, grad_probs = backward.input_grads(grad.contiguous(), rows, hidden, probs, ctx.batch)
        return None, None, grad_rows, grad_probs, *backward.finish()


def run_experts(kernel: ExpertKernel, rows: Tensor, groups: RowGroups, probs: Tensor | None) -> Tensor:
    """All local experts on rows sorted by expert, with autograd."""
    probs = None if probs is None else probs.reshape(-1, 1)
    return _Experts.apply(kernel, Batch(slice(None), groups), rows.contiguous(), probs, *kernel.parameters)
