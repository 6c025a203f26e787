"""`npu_swiglu` and its backward op. They know no weights per row, so those are multiplied in around them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.npu import on_npu, same_float, within_limits


def takes(hidden: Tensor) -> bool:
    if not on_npu(hidden) or hidden.numel() == 0:  # a rank may receive no tokens
        return False
    return within_limits("SwiGLU", {**same_float(hidden), "an even width": hidden.shape[-1] % 2 == 0})


def _activate(hidden: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(hidden.contiguous(), dim=-1)


def _hidden_grad(grad: Tensor, hidden: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), hidden.contiguous(), dim=-1)


def swiglu_backward(grad: Tensor, hidden: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of `hidden` and `weights`, and the forward result."""
    activated = _activate(hidden)
    if weights is None:
        return _hidden_grad(grad, hidden), None, activated
    scratch = grad * activated
    grad_weights = scratch.sum(-1, keepdim=True, dtype=weights.dtype)
    return _hidden_grad(scratch.copy_(grad).mul_(weights), hidden), grad_weights, activated.mul_(weights)


class SwiGLU(torch.autograd.Function):
    """Keeps only its inputs, where the kernel's own autograd and a product would also keep the result."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor | None, stored_dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(hidden.to(stored_dtype), weights)
        return _activate(hidden) if weights is None else _activate(hidden).mul_(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weights = ctx.saved_tensors
        if weights is None:
            return _hidden_grad(grad, hidden.to(grad.dtype)), None, None
        grad_hidden, grad_weights, _ = swiglu_backward(grad, hidden.to(grad.dtype), weights)
        return grad_hidden, grad_weights, None
