"""Ascend's MX quantiser and FP8 matmul, which only the 950 generation has."""

import functools
import re

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops import npu

# These kernels name a dtype by its number: torch's own, or one of torch_npu's.
_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15, torch.float8_e5m2: 291, torch.float8_e4m3fn: 292}
_E8M0 = 293


@functools.cache
def has_kernels() -> bool:
    return hasattr(torch.ops.npu, "npu_dynamic_mx_quant") and bool(
        re.search("Ascend(950|910_95)", device.device_name())
    )


def takes(tensor: Tensor) -> bool:
    return npu.on_npu(tensor) and has_kernels()


def _quantize(matrix: Tensor, axis: int, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scales have ceil(K / 64) in place of K, and a last axis of 2. A transposed view is not copied."""
    if not matrix.is_contiguous() and matrix.t().is_contiguous():
        values, scales = _quantize(matrix.t(), 1 - axis, kind)
        return values.t(), scales.transpose(0, 1)
    return torch.ops.npu.npu_dynamic_mx_quant(matrix.contiguous(), axis=axis, dst_type=_CODES[kind], block_size=32)


def matmul(left: Tensor, right: Tensor, left_kind: torch.dtype, right_kind: torch.dtype, dtype: torch.dtype) -> Tensor:
    """[M, K] x [K, N], both fp16 or bf16 and not empty."""
    (left, left_scales), (right, right_scales) = _quantize(left, 1, left_kind), _quantize(right, 0, right_kind)
    return torch.ops.npu.npu_quant_matmul(
        left,
        right,
        right_scales,
        pertoken_scale=left_scales,
        output_dtype=_CODES[dtype],
        scale_dtype=_E8M0,
        pertoken_scale_dtype=_E8M0,
        group_sizes=[1, 1, 32],
    )
