"""silu(gate) * up on [..., gate | up], with an optional weight per row, [..., 1]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

Gradients = tuple[Tensor, Tensor | None, Tensor | None]


class GateShape(NamedTuple):
    """gate * sigmoid(slope * gate) * (up + offset), with gate clamped to at most `limit`, and up to +-`limit`."""

    slope: float = 1.0
    limit: float | None = None
    offset: float = 0.0


class _KeepingInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: "SwiGLU", hidden: Tensor, weights: Tensor | None, stored: torch.dtype) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(hidden.to(stored), weights)
        return kernel.forward(hidden, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights = ctx.saved_tensors
        grad_hidden, grad_weights, _ = ctx.kernel.backward(grad, hidden.to(grad.dtype), weights, with_result=False)
        return None, grad_hidden, grad_weights, None


class SwiGLU:
    name = "torch"

    def __call__(self, hidden: Tensor, weights: Tensor | None = None, stored: torch.dtype | None = None) -> Tensor:
        """With autograd. Saves only its inputs for backward, and casts `hidden` to the dtype `stored` for that."""
        return _KeepingInputs.apply(self, hidden, weights, stored or hidden.dtype)

    def shaped(self, shape: GateShape, portable: "SwiGLU") -> "SwiGLU":
        """This kernel's version of a SwiGLU variant. If it has none, `portable`, the variant in plain torch."""
        return portable

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        gate, up = hidden.chunk(2, dim=-1)
        result = F.silu(gate).mul_(up)
        return result if weights is None else result.mul_(weights.to(hidden.dtype))

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        """The gradients of `hidden` and `weights`, and the forward result, which comes almost for free."""
        gate, up = hidden.chunk(2, dim=-1)
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_gate, grad_up = grad_hidden.chunk(2, dim=-1)
        activated = F.silu(gate)
        torch.mul(grad, activated, out=grad_up)
        grad_weights = None
        if weights is not None:
            grad_weights = torch.mul(grad_up, up, out=grad_gate).sum(-1, keepdim=True, dtype=weights.dtype)
            weights = weights.to(hidden.dtype)
            grad_up.mul_(weights)
            activated.mul_(weights)
            torch.mul(grad, weights, out=grad_gate).mul_(up)
        else:
            torch.mul(grad, up, out=grad_gate)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_hidden, grad_weights, activated.mul_(up) if with_result else None


def by_autograd(activate: Callable[..., Tensor], grad: Tensor, hidden: Tensor, weights: Tensor | None) -> Gradients:
    """What `SwiGLU.backward` gives, for any activation."""
    inputs = [tensor.detach().requires_grad_() for tensor in (hidden, weights) if tensor is not None]
    with torch.enable_grad():
        result = activate(*inputs)
    grads = torch.autograd.grad(result, inputs, grad)
    return grads[0], None if weights is None else grads[1], result.detach()


class PlainSwiGLU(SwiGLU):
    name = "plain"

    def __call__(self, hidden: Tensor, weights: Tensor | None = None, stored: torch.dtype | None = None) -> Tensor:
        return self.forward(hidden, weights)

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        gate, up = hidden.chunk(2, dim=-1)
        return F.silu(gate) * up if weights is None else (F.silu(gate) * up * weights).to(hidden.dtype)

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        return by_autograd(self, grad, hidden, weights)
