"""A table look-up whose gradient can go straight into `main_grad`, with no tensor as large as the table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of


class _FusedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.parameter = weight
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (ids,) = ctx.saved_tensors
        main_grad_of(ctx.parameter).index_add_(0, ids.reshape(-1), grad.reshape(ids.numel(), -1).float())
        return None, grad_after_fusion(ctx.parameter)


def embedding(ids: Tensor, weight: Tensor, fused: bool = False) -> Tensor:
    # Accelerators run index_add_ with atomic adds, which would make two runs differ.
    return _FusedEmbedding.apply(ids, weight) if fused and weight.is_cpu else F.embedding(ids, weight)
