"""x @ weight.T, with the collectives of a column-parallel layer hidden behind the matmuls of its backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import collectives
from megatron_npu.core.collectives import Group
from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.matmul import add_matmul_, matmul

_ALONE = Group("alone")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, fused: bool, group: Group, sequence_parallel: bool) -> Tensor:
        # Only this rank's share of the sequence is kept; backward gathers it again.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.parameter, ctx.group, ctx.sequence_parallel = weight if fused else None, group, sequence_parallel
        whole = collectives.all_gather(x, group).wait() if sequence_parallel else x
        output = whole.new_empty(*whole.shape[:-1], len(weight))
        matmul(whole.reshape(-1, whole.shape[-1]), weight.t(), out=output.view(-1, len(weight)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None, None]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, len(weight))
        gathering = reducing = grad_weight = None
        if x is not None:
            gathering = collectives.all_gather(x, ctx.group if ctx.sequence_parallel else _ALONE)
        if ctx.needs_input_grad[0]:
            reduce = collectives.reduce_scatter if ctx.sequence_parallel else collectives.all_reduce
            reducing = reduce(matmul(rows, weight).view(*grad.shape[:-1], weight.shape[1]), ctx.group)
        if gathering is not None:
            inputs = gathering.wait().reshape(-1, weight.shape[1])
            if ctx.parameter is None:
                grad_weight = matmul(rows.t(), inputs)
            else:
                add_matmul_(main_grad_of(ctx.parameter), rows.t(), inputs)
                grad_weight = grad_after_fusion(ctx.parameter)
        return None if reducing is None else reducing.wait(), grad_weight, None, None, None


def linear(
    x: Tensor, weight: Tensor, *, fused: bool = False, group: Group = _ALONE, sequence_parallel: bool = False
) -> Tensor:
    """`group` splits the weight's rows, so it sums the input's gradient; `sequence_parallel` splits x over it too.

    `fused` adds the weight's gradient straight into its `main_grad`.
    """
    return _Linear.apply(x, weight, fused and weight.is_leaf, group, sequence_parallel)
