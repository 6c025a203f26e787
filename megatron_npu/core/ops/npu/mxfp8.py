"""Ascend's MX quantisers and FP8 matmuls, which only the 950 generation has."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.mxfp8 import BLOCK, Factor, Float8, MXDenseProducts, MXGroupedProducts, Quantizer, as_16_bits
from megatron_npu.core.ops.npu import is_950, on_npu
from megatron_npu.core.ops.npu.matmul import ONE_STACK, SPLIT_ROWS, is_transposed, takes_grouped

# These kernels name a dtype by its number: torch's own, or one of torch_npu's.
_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15, torch.float8_e5m2: 291, torch.float8_e4m3fn: 292}
_TORCH_CODES = {torch.float8_e5m2: 23, torch.float8_e4m3fn: 24}
_E8M0 = 293


def has_kernels() -> bool:
    needed = "npu_dynamic_mx_quant", "npu_add_quant_gmm_", "npu_add_quant_matmul_"
    return all(hasattr(torch.ops.npu, op) for op in needed) and is_950()


def _quantize(matrices: Tensor, axis: int, kind: Float8) -> tuple[Tensor, Tensor]:
    """`axis` is -1 or -2. The scales have ceil(K / 64) there, and a last axis of 2. A transposed view is not copied."""
    if is_transposed(matrices):
        values, scales = _quantize(matrices.mT, -3 - axis, kind)
        return values.mT, scales.transpose(-2, -3)
    options = {"axis": matrices.dim() + axis, "dst_type": _CODES[kind.dtype], "block_size": BLOCK}
    return torch.ops.npu.npu_dynamic_mx_quant(as_16_bits(matrices).contiguous(), **options)


def _quantize_along_tokens(rows: Tensor, groups: RowGroups, kind: Float8) -> tuple[Tensor, Tensor]:
    """The blocks start again at each expert. The scales are [rows // 64 + experts, width, 2]."""
    options = {"dst_type": _TORCH_CODES[kind.dtype], "blocksize": BLOCK}
    return torch.ops.npu.npu_grouped_dynamic_mx_quant(as_16_bits(rows).contiguous(), groups.ends, **options)


class AscendMXDenseProducts(MXDenseProducts):
    name = "npu_quant_matmul, npu_add_quant_matmul_"

    def quantizer(self, like: Tensor) -> Quantizer:
        return _quantize if on_npu(like) else super().quantizer(like)

    def multiply(self, left: Factor, right: Factor, dtype: torch.dtype) -> Tensor:
        if not on_npu(left[0]):
            return super().multiply(left, right, dtype)
        return torch.ops.npu.npu_quant_matmul(
            left[0],
            *right,
            pertoken_scale=left[1],
            output_dtype=_CODES[dtype],
            scale_dtype=_E8M0,
            pertoken_scale_dtype=_E8M0,
            group_sizes=[1, 1, BLOCK],
        )

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor) -> None:
        is_direct = total.dtype == torch.float32 and total.is_contiguous()
        if not (self.quantizes_weight_grad and on_npu(rows) and is_direct and rows.numel() and grad_output.numel()):
            super().add_weight_grad_(total, rows, grad_output)
            return
        left, left_scales = _quantize(grad_output.contiguous(), -2, self.formats.gradient)
        right = _quantize(rows.contiguous(), -2, self.formats.forward)
        scales: dict[str, Any] = {"x1_scale": left_scales.transpose(0, 1), "x1_scale_dtype": _E8M0}
        torch.ops.npu.npu_add_quant_matmul_(
            total, left.t(), *right, group_sizes=[1, 1, BLOCK], x2_scale_dtype=_E8M0, **scales
        )


class AscendMXGroupedProducts(MXGroupedProducts):
    name = "npu_grouped_matmul, npu_add_quant_gmm_"

    def product(self, rows: Tensor, weights: Tensor, groups: RowGroups, kind: Float8) -> Tensor:
        if not takes_grouped(rows, weights, weights.shape):
            return super().product(rows, weights, groups, kind)
        left, left_scales = _quantize(rows.contiguous(), -1, kind)
        right, right_scales = self._experts_factor(weights, _quantize)
        return torch.ops.npu.npu_grouped_matmul(
            [left],
            [right],
            scale=[right_scales],
            per_token_scale=[left_scales],
            group_list=groups.wide_ends,
            split_item=ONE_STACK,
            group_type=SPLIT_ROWS,
            output_dtype=_CODES[rows.dtype],
            scale_dtype=_E8M0,
            per_token_scale_dtype=_E8M0,
        )[0]

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        if not (self.quantizes_weight_grad and takes_grouped(rows, grad_output, total.shape)):
            super().add_weight_grad_(total, rows, grad_output, groups)
            return
        factors = [
            _quantize_along_tokens(rows, groups, self.formats.forward),
            _quantize_along_tokens(grad_output, groups, self.formats.gradient),
        ]
        if is_transposed(total):
            total, factors = total.mT, factors[::-1]
        (left, left_scales), (right, right_scales) = factors
        is_direct = total.dtype == torch.float32 and total.is_contiguous()
        target = total if is_direct else total.new_zeros(total.shape, dtype=torch.float32)
        scales: dict[str, Any] = {"x1_scale": left_scales.transpose(0, 1), "x1_scale_dtype": _E8M0}
        torch.ops.npu.npu_add_quant_gmm_(
            target, left.t(), right, right_scales, groups.wide_ends, x2_scale_dtype=_E8M0, **scales
        )
        if not is_direct:
            total.add_(target)
