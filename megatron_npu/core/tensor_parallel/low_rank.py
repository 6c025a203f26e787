"""LoRA's two low-rank matmuls around a linear layer. They add in place, so they allocate no full-width tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.matmul import DenseProducts, add_matmul_
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.core.tensor_parallel.weight_grad import rows_of, save_for_weight_grad, weight_grad


class _DownProjection(torch.autograd.Function):
    """Also returns x for the base layer's matmul, so that backward can add in place to the gradient from there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, scale: float, products: DenseProducts, fused: bool) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, a)
        save_for_weight_grad(ctx, a, products, fused)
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


class _AddUpProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, narrow: Tensor, b: Tensor, products: DenseProducts, fused: bool) -> Tensor:
        ctx.save_for_backward(narrow, b)
        save_for_weight_grad(ctx, b, products, fused)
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
    x, narrow = _DownProjection.apply(x, a, scale, products, fused)
    narrow = move(narrow)
    return _AddUpProjection.apply(product(x), narrow, b, products, fused)
