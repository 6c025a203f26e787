"""The step between an MLP's two projections."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.swiglu import swiglu, swiglu_backward
from megatron_npu.core.transformer.transformer_config import TransformerConfig


@dataclasses.dataclass(frozen=True)
class Activation:
    """act(h), or act(gate) * up if gated; then times a weight per row, [..., 1], if there is one."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    fused: bool = True
    npu_kernel: bool = False

    @classmethod
    def of(cls, config: TransformerConfig) -> "Activation":
        features = config.features
        return cls(config.activation_func, config.gated_linear_unit, features.fuses_ops, features.use_fused_swiglu)

    @property
    def is_fused_swiglu(self) -> bool:
        return self.fused and self.gated and self.function is F.silu

    def __call__(self, hidden: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.is_fused_swiglu:
            weights = None if weights is None else weights.reshape(*hidden.shape[:-1], 1)
            return swiglu(hidden, weights, npu_kernel=self.npu_kernel)
        if self.gated:
            gate, up = hidden.chunk(2, dim=-1)
            result = self.function(gate) * up
        else:
            result = self.function(hidden)
        return result if weights is None else (result * weights).to(hidden.dtype)

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """The gradients of `hidden` and `weights`, and the forward result, for hand-written backward passes."""
        if self.is_fused_swiglu:
            return swiglu_backward(grad, hidden, weights, npu_kernel=self.npu_kernel)
        inputs = [tensor.detach().requires_grad_() for tensor in (hidden, weights) if tensor is not None]
        with torch.enable_grad():
            result = self(*inputs)
        grads = torch.autograd.grad(result, inputs, grad)
        return grads[0], None if weights is None else grads[1], result.detach()
