"""`npu_swiglu` and its backward op. They know no weights per row, so those are multiplied in around them."""

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float
from megatron_npu.core.ops.swiglu import Gradients, SwiGLU


def _takes(hidden: Tensor) -> bool:
    if not on_npu(hidden) or hidden.numel() == 0:  # a rank may receive no tokens
        return False
    return within_limits("SwiGLU", {**same_float(hidden), "an even width": hidden.shape[-1] % 2 == 0})


def _hidden_grad(grad: Tensor, hidden: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), hidden.contiguous(), dim=-1)


class AscendSwiGLU(SwiGLU):
    name = "npu_swiglu"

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
