"""SwiGLU under Megatron's names."""

import torch
from torch import Tensor

from megatron_npu.core.ops.kernels import choose_kernels


def swiglu(
    hidden: Tensor, weights: Tensor | None = None, stored_dtype: torch.dtype | None = None, *, npu_kernel: bool = False
) -> Tensor:
    """Saves only its inputs for backward, with `hidden` in `stored_dtype`. `npu_kernel` means --use-fused-swiglu."""
    return choose_kernels(hidden.dtype, flagged=["swiglu"] * npu_kernel).swiglu(hidden, weights, stored_dtype)


def bias_swiglu_impl(input: Tensor, bias: Tensor | None, fp8_input_store: bool = False) -> Tensor:
    return swiglu(input if bias is None else input + bias, None, torch.float8_e4m3fn if fp8_input_store else None)


def weighted_bias_swiglu_impl(
    input: Tensor, bias: Tensor | None, weights: Tensor | None, fp8_input_store: bool = False
) -> Tensor:
    """silu(gate) * up * weights, for an input [..., gate | up] and one weight per row."""
    if bias is not None:
        raise NotImplementedError("weighted SwiGLU takes no bias; add it to the input first")
    weights = None if weights is None else weights.reshape(*input.shape[:-1], 1)
    return swiglu(input, weights, torch.float8_e4m3fn if fp8_input_store else None)
