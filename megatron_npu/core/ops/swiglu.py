"""silu(gate) * up on [..., gate | up], with an optional weight per row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.npu import swiglu as ascend


def swiglu_backward(
    grad: Tensor, hidden: Tensor, weights: Tensor | None, *, npu_kernel: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of `hidden` and `weights`, and the forward result, which comes almost for free."""
    if npu_kernel and ascend.takes(hidden):
        return ascend.swiglu_backward(grad, hidden, weights)
    gate, up = hidden.chunk(2, dim=-1)
    grad_hidden = hidden.new_empty(hidden.shape)
    grad_gate, grad_up = grad_hidden.chunk(2, dim=-1)
    activated = F.silu(gate)
    torch.mul(grad, activated, out=grad_up)
    grad_weights = None
    if weights is not None:
        grad_weights = torch.mul(grad_up, up, out=grad_gate).sum(-1, keepdim=True, dtype=weights.dtype)
        grad_up.mul_(weights)
        activated.mul_(weights)
        torch.mul(grad, weights, out=grad_gate).mul_(up)
    else:
        torch.mul(grad, up, out=grad_gate)
    torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    return grad_hidden, grad_weights, activated.mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor | None, stored_dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(hidden.to(stored_dtype), weights)
        gate, up = hidden.chunk(2, dim=-1)
        result = F.silu(gate).mul_(up)
        return result if weights is None else result.mul_(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weights = ctx.saved_tensors
        grad_hidden, grad_weights, _ = swiglu_backward(grad, hidden.to(grad.dtype), weights)
        return grad_hidden, grad_weights, None


def swiglu(
    hidden: Tensor, weights: Tensor | None = None, stored_dtype: torch.dtype | None = None, *, npu_kernel: bool = False
) -> Tensor:
    """Keeps only its inputs for backward, `hidden` as `stored_dtype`. `weights` is [..., 1]."""
    if npu_kernel and ascend.takes(hidden):
        return ascend.SwiGLU.apply(hidden, weights, stored_dtype or hidden.dtype)
    return _SwiGLU.apply(hidden, weights, stored_dtype or hidden.dtype)
