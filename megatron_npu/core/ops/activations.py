"""The activations other than plain SwiGLU. Like SwiGLU, they save only their inputs and have a custom backward."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.swiglu import GateShape, Gradients, SwiGLU

Function = Callable[[Tensor], Tensor]
QUICK_GELU_SLOPE = 1.702


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(QUICK_GELU_SLOPE * x)


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


# For each function, the gradient of its input, from the gradient of its output and the input.
DERIVATIVES: dict[Function, Callable[[Tensor, Tensor], Tensor]] = {
    F.silu: lambda grad, x: torch.ops.aten.silu_backward(grad, x),
    F.gelu: lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    gelu_tanh: lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    quick_gelu: lambda grad, x: torch.ops.aten.silu_backward(grad, QUICK_GELU_SLOPE * x),  # it is silu(a x) / a
    squared_relu: lambda grad, x: F.relu(x).mul_(grad).mul_(2),
}


@dataclasses.dataclass(frozen=True)
class Formula:
    """function(h), or if gated function(min(gate, limit)) * (clamp(up, -limit, limit) + offset) on [..., gate | up]."""

    function: Function
    gated: bool
    limit: float | None = None
    offset: float = 0.0

    @property
    def gate_shape(self) -> GateShape | None:
        """The settings of the SwiGLU variant that this formula is, or None if it is not one."""
        slope = 1.0 if self.function is F.silu else QUICK_GELU_SLOPE if self.function is quick_gelu else None
        return GateShape(slope, self.limit, self.offset) if self.gated and slope else None

    def operands(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The function's input, and the factor by which its output is multiplied."""
        if not self.gated:
            return hidden, None
        gate, up = hidden.chunk(2, dim=-1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.offset if self.offset else up

    def __call__(self, hidden: Tensor, weights: Tensor | None = None) -> Tensor:
        """In plain torch, for any function."""
        gate, up = self.operands(hidden)
        result = self.function(gate) if up is None else self.function(gate) * up
        return result if weights is None else (result * weights).to(hidden.dtype)


def kernel_for(formula: Formula, swiglu: SwiGLU) -> SwiGLU:
    """The op for a formula whose function is in `DERIVATIVES`. SwiGLU variants use `swiglu`'s fused kernels."""
    if (shape := formula.gate_shape) is None:
        return LeanActivation(formula)
    return swiglu if shape == GateShape() else swiglu.shaped(shape, LeanActivation(formula))


class LeanActivation(SwiGLU):
    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        gate, up = self.formula.operands(hidden)
        result = self.formula.function(gate) if up is None else self.formula.function(gate).mul_(up)
        return result if weights is None else result.mul_(weights.to(hidden.dtype))

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        formula, grad_weights = self.formula, None
        gate, up = formula.operands(hidden)
        result = formula.function(gate)
        narrow = None if weights is None else weights.to(hidden.dtype)
        weighted = grad if narrow is None else grad * narrow
        if up is None:
            grad_hidden = DERIVATIVES[formula.function](weighted, gate)
        else:
            grad_hidden = hidden.new_empty(hidden.shape)
            grad_gate, grad_up = grad_hidden.chunk(2, dim=-1)
            grad_gate.copy_(DERIVATIVES[formula.function](torch.mul(weighted, up, out=grad_up), gate))
            torch.mul(weighted, result, out=grad_up)
            if formula.limit is not None:
                raw_gate, raw_up = hidden.chunk(2, dim=-1)
                grad_gate.masked_fill_(raw_gate > formula.limit, 0)
                grad_up.masked_fill_(raw_up.abs() > formula.limit, 0)
            if with_result or weights is not None:
                result.mul_(up)
        if weights is not None and narrow is not None:
            grad_weights = torch.mul(grad, result, out=weighted).sum(-1, keepdim=True, dtype=weights.dtype)
            result.mul_(narrow)
        return grad_hidden, grad_weights, result if with_result else None
