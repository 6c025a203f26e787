"""x @ weight.T for a tensor-parallel layer, with its collectives overlapped with its matmuls."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import ALONE, Group
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.tensor_parallel.low_rank import with_low_rank
from megatron_npu.core.tensor_parallel.mc2 import all_gather_matmul, matmul_reduce_scatter
from megatron_npu.core.tensor_parallel.weight_grad import rows_of, save_for_weight_grad, weight_grad


def _shaped(rows: Tensor, length: int, like: Tensor) -> Tensor:
    # Detached, since autograd lets nobody change in place a view that a Function returns.
    return rows.view(length, *like.shape[1:-1], rows.shape[1]).detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        products: DenseProducts,
        fused: bool,
        group: Group,
        sequence_parallel: bool,
        mc2: bool,
    ) -> Tensor:
        # Only this rank's share of the sequence is kept; backward gathers it again.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        save_for_weight_grad(ctx, weight, products, fused)
        ctx.group, ctx.sequence_parallel, ctx.mc2 = group, sequence_parallel, mc2
        if mc2:
            return _shaped(all_gather_matmul(rows_of(x), weight.t(), group)[0], group.size * len(x), x)
        whole = collectives.all_gather(x, group).wait() if sequence_parallel else x
        output = whole.new_empty(*whole.shape[:-1], len(weight))
        products.forward(rows_of(whole), weight, out=output.view(-1, len(weight)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The all-gather of x overlaps the input's gradient, whose reduction then overlaps the weight's gradient."""
        x, weight = ctx.saved_tensors
        rows, group = rows_of(grad), ctx.group
        if ctx.mc2 and x is None:  # a frozen weight leaves no second matmul to hide behind
            grad_x = _shaped(matmul_reduce_scatter(rows, weight, group), len(grad) // group.size, grad)
            return grad_x, *[None] * 6
        gathering = reducing = grad_weight = None
        if x is not None:
            gathering = collectives.all_gather(x, group if ctx.sequence_parallel else ALONE)
        if ctx.needs_input_grad[0]:
            reduce = collectives.reduce_scatter if ctx.sequence_parallel else collectives.all_reduce
            grad_x = ctx.products.input_grad(rows, weight).view(*grad.shape[:-1], weight.shape[1])
            reducing = reduce(grad_x, group, any_dtype=True)
        if gathering is not None:
            grad_weight = weight_grad(ctx, rows_of(gathering.wait()), rows)
        return None if reducing is None else reducing.wait(), grad_weight, *[None] * 5


class _ScatteredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, products: DenseProducts, fused: bool, group: Group) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        save_for_weight_grad(ctx, weight, products, fused)
        ctx.group = group
        return _shaped(matmul_reduce_scatter(rows_of(x), weight.t(), group), len(x) // group.size, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = whole = None
        if ctx.needs_input_grad[0]:
            product, whole = all_gather_matmul(rows_of(grad), weight, ctx.group, keep_gathered=x is not None)
            grad_x = _shaped(product, ctx.group.size * len(grad), grad)
        if x is not None:
            whole = collectives.all_gather(rows_of(grad), ctx.group).wait() if whole is None else whole
            grad_weight = weight_grad(ctx, rows_of(x), whole)
        return grad_x, grad_weight, None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    products: DenseProducts,
    *,
    fused: bool = False,
    group: Group = ALONE,
    sequence_parallel: bool = False,
    mc2: bool = False,
    adapter: LowRank | None = None,
) -> Tensor:
    """The weight's rows are sharded over `group`, so the input's gradient is summed over it.

    With `sequence_parallel`, x is sharded over `group` too. `fused` adds the weight's gradient directly into its
    `main_grad`. `mc2` fuses the all-gather of x with the matmul. An `adapter`'s B is sharded as the weight is.
    """
    mc2 = mc2 and sequence_parallel and group.size > 1

    def product(x: Tensor) -> Tensor:
        return _Linear.apply(x, weight, products, fused, group, sequence_parallel, mc2)

    if adapter is None:
        return product(x)
    gather, copy = mappings.gather_from_sequence_parallel_region, mappings.copy_to_tensor_model_parallel_region
    move = functools.partial(gather if sequence_parallel else copy, group=group)
    return with_low_rank(product, move, x, adapter, products, fused)


def scattered_linear(
    x: Tensor,
    weight: Tensor,
    products: DenseProducts,
    group: Group,
    *,
    fused: bool = False,
    adapter: LowRank | None = None,
) -> Tensor:
    """The row-parallel matmul under MC2: the weight's columns are sharded, and the result is reduce-scattered."""
    mappings.check_divides(x, 0, group)

    def product(x: Tensor) -> Tensor:
        return _ScatteredLinear.apply(x, weight, products, fused, group)

    if adapter is None:
        return product(x)
    move = functools.partial(mappings.reduce_scatter_to_sequence_parallel_region, group=group)
    return with_low_rank(product, move, x, adapter, products, fused)
