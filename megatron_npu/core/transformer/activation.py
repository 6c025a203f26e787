"""The step between an MLP's two projections."""

import dataclasses
import functools

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.activations import DERIVATIVES, Formula, Function, kernel_for
from megatron_npu.core.ops.swiglu import Gradients, PlainSwiGLU, SwiGLU, by_autograd
from megatron_npu.core.transformer.transformer_config import TransformerConfig


@dataclasses.dataclass(frozen=True)
class Activation:
    """Applies a `Formula`, and then multiplies each row by its weight, [..., 1], if weights are given."""

    function: Function
    gated: bool
    swiglu: SwiGLU  # runs if the formula is a kind of SwiGLU
    limit: float | None = None
    offset: float = 0.0

    @classmethod
    def of(cls, config: TransformerConfig) -> "Activation":
        ours = config.our_view()
        clamp, offset = ours.activation_func_clamp_value, ours.glu_linear_offset
        return cls(config.activation_func, config.gated_linear_unit, config.kernels().swiglu, clamp, offset)

    @functools.cached_property
    def formula(self) -> Formula:
        return Formula(self.function, self.gated, self.limit, self.offset)

    @functools.cached_property
    def _kernel(self) -> SwiGLU | None:
        """None if autograd differentiates the formula."""
        is_one_op = not self.gated and self.function in (F.gelu, F.silu)  # torch keeps only the input of these
        is_known = any(self.function is known for known in DERIVATIVES)
        is_plain = isinstance(self.swiglu, PlainSwiGLU)
        return kernel_for(self.formula, self.swiglu) if is_known and not (is_one_op or is_plain) else None

    def __call__(self, hidden: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._kernel is None:
            return self.formula(hidden, weights)
        return self._kernel(hidden, None if weights is None else weights.reshape(*hidden.shape[:-1], 1))

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None) -> Gradients:
        """The gradients of `hidden` and `weights`, and the forward result, for hand-written backward passes."""
        if self._kernel is None:
            return by_autograd(self, grad, hidden, weights)
        return self._kernel.backward(grad, hidden, weights)
