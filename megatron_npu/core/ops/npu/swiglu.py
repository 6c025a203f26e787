"""`npu_swiglu` and its backward op. They take no weight for each row, so the weights are multiplied in separately."""

import functools
import math

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float
from megatron_npu.core.ops.swiglu import GateShape, Gradients, SwiGLU


def _takes(hidden: Tensor) -> bool:
    if not on_npu(hidden) or hidden.numel() == 0:  # a rank may receive no tokens
        return False
    return within_limits("SwiGLU", {**same_float(hidden), "an even width": hidden.shape[-1] % 2 == 0})


def _hidden_grad(grad: Tensor, hidden: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), hidden.contiguous(), dim=-1)


class AscendSwiGLU(SwiGLU):
    name = "npu_swiglu"

    def shaped(self, shape: GateShape, portable: SwiGLU) -> SwiGLU:
        return _ShapedSwiGLU(shape, self)

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        if not _takes(hidden):
            return super().forward(hidden, weights)
        result = torch.ops.npu.npu_swiglu(hidden.contiguous(), dim=-1)
        return result if weights is None else result.mul_(weights.to(hidden.dtype))

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        if not _takes(hidden):
            return super().backward(grad, hidden, weights, with_result)
        if weights is None:
            return _hidden_grad(grad, hidden), None, self.forward(hidden, None) if with_result else None
        activated, narrow = self.forward(hidden, None), weights.to(hidden.dtype)
        scratch = grad * activated
        grad_weights = scratch.sum(-1, keepdim=True, dtype=weights.dtype)
        grad_hidden = _hidden_grad(torch.mul(grad, narrow, out=scratch), hidden)
        return grad_hidden, grad_weights, activated.mul_(narrow) if with_result else None


@functools.lru_cache(maxsize=32)
def _by_column(gate: float, up: float, width: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    """One value for the gate's half of the columns, and one for the other half."""
    with torch.inference_mode(False):
        return torch.cat([torch.full((width // 2,), value, dtype=dtype, device=place) for value in (gate, up)])


def _scaled_(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


class _ShapedSwiGLU(SwiGLU):
    """A SwiGLU variant on the plain kernel. With slope a, the result is SwiGLU(a * [gate | up + offset]) / a^2."""

    def __init__(self, shape: GateShape, plain: SwiGLU) -> None:
        self.shape, self.plain, self.factor = shape, plain, shape.slope**-2

    def _operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """`hidden` after clamping, and the input for plain SwiGLU."""
        (slope, limit, offset), like = self.shape, (hidden.shape[-1], hidden.dtype, hidden.device)
        if limit is not None:
            hidden = hidden.clamp(_by_column(-math.inf, -limit, *like), _by_column(limit, limit, *like))
        if slope == 1 and not offset:
            return hidden, hidden
        return hidden, torch.add(_by_column(0, slope * offset, *like), hidden, alpha=slope)

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        operand = self._operands(hidden)[1]
        if weights is None:
            return _scaled_(self.plain.forward(operand, None), self.factor)
        return self.plain.forward(operand, weights * self.factor)

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        clamped, operand = self._operands(hidden)
        is_clamped = None if clamped is hidden else clamped != hidden
        del clamped
        scaled, left = (None, self.factor) if weights is None else (weights * self.factor, 1.0)
        grad_hidden, grad_weights, result = self.plain.backward(grad, operand, scaled, with_result)
        if is_clamped is not None:
            grad_hidden.masked_fill_(is_clamped, 0)
        return (
            _scaled_(grad_hidden, self.shape.slope * left),
            None if grad_weights is None else _scaled_(grad_weights, self.factor),
            None if result is None else _scaled_(result, left),
        )
