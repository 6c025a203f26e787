"""A table look-up whose gradient can go straight into `main_grad`, with no tensor as large as the table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.numerics import sorting_order


class _FusedLookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: "Embedding", ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.kernel, ctx.parameter = kernel, weight
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None]:
        (ids,), total = ctx.saved_tensors, main_grad_of(ctx.parameter)
        if ids.numel():
            ctx.kernel.add_grad_(total, ids.reshape(-1), grad.reshape(ids.numel(), -1).to(total.dtype))
        return None, None, grad_after_fusion(ctx.parameter)


class Embedding:
    name = "torch, summed by token id"

    def __call__(self, ids: Tensor, weight: Tensor, fused: bool = False) -> Tensor:
        """`fused` adds the gradient into the weight's `main_grad`."""
        return _FusedLookUp.apply(self, ids, weight) if fused else F.embedding(ids, weight)

    def add_grad_(self, total: Tensor, ids: Tensor, grad: Tensor) -> None:
        """total[ids[i]] += grad[i].

        Accelerators run `index_add_` with atomic adds, in an order that differs from run to run. So the rows of each
        id are summed first, into a table of one row per token. Its unused rows are zeros, whose order does not matter.
        """
        order = sorting_order(ids, len(total))
        in_order = ids.int().index_select(0, order)
        number = F.pad((in_order[1:] != in_order[:-1]).cumsum(0, dtype=torch.int32), (1, 0))  # among the distinct ids
        number_of_token = torch.empty_like(number).scatter_(0, order, number)
        sums = torch.ops.aten.embedding_dense_backward(grad, number_of_token, len(ids), -1, False)
        total.index_add_(0, in_order.scatter(0, number.long(), in_order), sums)
