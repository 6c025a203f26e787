"""The gradient of a dense weight, for the backward passes of linear layers and of LoRA's matrices."""

from typing import Any

from torch import Tensor

from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.weight_gradients import queue_for
from megatron_npu.errors import ConfigError


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def save_for_weight_grad(ctx: Any, weight: Tensor, products: DenseProducts, fused: bool) -> None:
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
