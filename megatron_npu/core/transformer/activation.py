"""The step between an MLP's two projections."""

import dataclasses
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.swiglu import Gradients, SwiGLU, by_autograd
from megatron_npu.core.transformer.transformer_config import TransformerConfig


@dataclasses.dataclass(frozen=True)
class Activation:
    """act(h), or act(gate) * up if gated; then times a weight per row, [..., 1], if there is one."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    swiglu: SwiGLU  # runs if the function is a gated SiLU

    @classmethod
    def of(cls, config: TransformerConfig) -> "Activation":
        return cls(config.activation_func, config.gated_linear_unit, config.kernels().swiglu)

    @property
    def is_swiglu(self) -> bool:
        return self.gated and self.function is F.silu

    def __call__(self, hidden: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.is_swiglu:
            return self.swiglu(hidden, None if weights is None else weights.reshape(*hidden.shape[:-1], 1))
        if self.gated:
            gate, up = hidden.chunk(2, dim=-1)
            result = self.function(gate) * up
        else:
            result = self.function(hidden)
        return result if weights is None else (result * weights).to(hidden.dtype)

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None) -> Gradients:
        """The gradients of `hidden` and `weights`, and the forward result, for hand-written backward passes."""
        if self.is_swiglu:
            return self.swiglu.backward(grad, hidden, weights)
        return by_autograd(self, grad, hidden, weights)
