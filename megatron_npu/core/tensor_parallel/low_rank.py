"""LoRA's two narrow products around a linear layer's own. They add in place, so neither pass makes a wide tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.matmul import DenseProducts, add_matmul_
from megatron_npu.core.ops.weight_gradients import queue_for
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import ConfigError


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def keep_weight(ctx: Any, weight: Tensor, products: DenseProducts, fused: bool) -> None:
    """In forward, note what `weight_grad` will need."""
    ctx.parameter, ctx.products, ctx.fused = weight if weight.is_leaf else None, products, fused and weight.is_leaf


def weight_grad(ctx: Any, rows: Tensor, grad_rows: Tensor) -> Tensor | None:
    """What autograd gets for a dense weight. The gradient is returned, added into `main_grad`, or deferred."""
    weight, products, fused = ctx.parameter, ctx.products, ctx.fused
    if (queue := queue_for(weight)) is not None:
        versions = rows._version, grad_rows._version

        def add() -> None:
            if (rows._version, grad_rows._version) != versions:
                raise ConfigError(
                    "a linear layer's input or output gradient was changed in place before its deferred weight "
                    "gradient was computed; make the backward function that does so work on a copy"
                )
            if fused:
                products.add_weight_grad_(main_grad_of(weight), rows, grad_rows)
            else:
                weight.main_grad.add_(products.weight_grad(rows, grad_rows))

        queue.add(add, weight)
        return None
    if not fused:
        return products.weight_grad(rows, grad_rows)
    products.add_weight_grad_(main_grad_of(weight), rows, grad_rows)
    return grad_after_fusion(weight)


class _Narrow(torch.autograd.Function):
    """Also passes x on to the layer's own product, so that backward can add to that one's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, scale: float, products: DenseProducts, fused: bool) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, a)
        keep_weight(ctx, a, products, fused)
        ctx.scale = scale
        narrow, passed_on = x.new_empty(*x.shape[:-1], len(a)), x.detach()
        products.forward(rows_of(x), a, out=rows_of(narrow))
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(passed_on)
        ctx.set_materialize_grads(False)
        return passed_on, narrow.mul_(scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor | None, grad_narrow: Tensor) -> tuple[Tensor | None, ...]:
        (x, a), grad_rows = ctx.saved_tensors, rows_of(grad_narrow) * ctx.scale
        if grad_x is not None:
            add_matmul_(grad_x.view(-1, a.shape[1]), grad_rows, a)
        return grad_x, None if x is None else weight_grad(ctx, rows_of(x), grad_rows), None, None, None


class _AddWidened(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, narrow: Tensor, b: Tensor, products: DenseProducts, fused: bool) -> Tensor:
        ctx.save_for_backward(narrow, b)
        keep_weight(ctx, b, products, fused)
        ctx.mark_dirty(output)
        add_matmul_(output.view(-1, len(b)), rows_of(narrow), b.t())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, b), grad = ctx.saved_tensors, grad.contiguous()
        grad_narrow = ctx.products.input_grad(rows_of(grad), b).view(narrow.shape)
        grad_b = weight_grad(ctx, rows_of(narrow), rows_of(grad)) if ctx.needs_input_grad[2] else None
        return grad, grad_narrow, grad_b, None, None


def with_low_rank(
    product: Callable[[Tensor], Tensor],
    move: Callable[[Tensor], Tensor],
    x: Tensor,
    factors: LowRank,
    products: DenseProducts,
    fused: bool,
) -> Tensor:
    """product(x) + scale * move(x @ a.T) @ b.T, where `move` is the collective that `product` contains."""
    (a, b, scale), products = factors, products.plain()
    x, narrow = _Narrow.apply(x, a, scale, products, fused)
    narrow = move(narrow)
    return _AddWidened.apply(product(x), narrow, b, products, fused)
