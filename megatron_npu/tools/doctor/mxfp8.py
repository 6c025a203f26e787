"""MXFP8's six matmuls, compared with ordinary matmuls of operands that the host has rounded with torch's float8.

The speed-up is therefore that of FP8, including the quantisation of both operands, over no quantisation.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.cases import Maker, OpCase
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import Kernels
from megatron_npu.core.ops.mxfp8 import BLOCK, FORMATS, Float8

_FORMATS = FORMATS["HYBRID"]  # which has both kinds
_PRODUCTS = ("forward", "input gradient", "weight gradient")


def _rounded(tensor: Tensor, axis: int, kind: Float8) -> Tensor:
    values = tensor.cpu().float().movedim(axis, -1)
    blocks = F.pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = 2.0 ** (torch.frexp(blocks.abs().amax(-1, keepdim=True)).exponent - 1 - kind.greatest_exponent)
    numbers = (blocks / scales).clamp(-kind.largest, kind.largest).to(kind.dtype).float() * scales
    return numbers.flatten(-2)[..., : values.shape[-1]].movedim(-1, axis).contiguous().to(tensor)


def _counts(rows: Tensor, is_grouped: bool) -> list[int]:
    """One expert has no row, one has a single row, and the last two start inside a block."""
    return [len(rows) // 4 + 2, 0, 1, len(rows) - len(rows) // 4 - 3] if is_grouped else [len(rows)]


def _case(product: str, is_grouped: bool) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        """The product's two factors, as they are and rounded. Weights are [experts, in, out]."""
        inner, outer, experts = maker.width, 3 * maker.width // 2, 4 if is_grouped else 1
        shapes = (maker.tokens, inner), (maker.tokens, outer), (experts, inner, outer)
        rows, grad, weights = (maker.fixed(*shape, dtype=torch.bfloat16).to(maker.dtype) for shape in shapes)
        if product == "weight gradient":
            pairs = (rows, _FORMATS.forward), (grad, _FORMATS.gradient)
            runs = [count for count in _counts(rows, is_grouped) if count]
            return [rows, grad, *(torch.cat([_rounded(x, 0, kind) for x in all_.split(runs)]) for all_, kind in pairs)]
        weights = weights if is_grouped else weights.mT.contiguous().mT  # a dense weight is stored as [out, in]
        if product == "forward":
            return [rows, weights, _rounded(rows, 1, _FORMATS.forward), _rounded(weights, 1, _FORMATS.forward)]
        return [grad, weights, _rounded(grad, 1, _FORMATS.gradient), _rounded(weights, 2, _FORMATS.forward).mT]

    def fast(kernels: Kernels, left: Tensor, right: Tensor, *unused: Tensor) -> Tensor:
        kernels, groups = kernels.in_mxfp8(_FORMATS), RowGroups(_counts(left, is_grouped), left.device)
        if product != "weight gradient":
            method = "forward" if product == "forward" else "input_grad"
            if is_grouped:
                return getattr(kernels.grouped, method)(left, right, groups)
            return getattr(kernels.dense, method)(left, right[0].t())
        if is_grouped:
            total = left.new_ones(groups.size, left.shape[1], right.shape[1], dtype=torch.float32)
            kernels.grouped.add_weight_grad_(total, left, right, groups)
            return total
        total = left.new_ones(right.shape[1], left.shape[1], dtype=torch.float32)
        kernels.dense.add_weight_grad_(total, left, right)
        return total.t()[None]

    def plain(*factors: Tensor) -> Tensor:
        left, right = factors[2:]
        counts = _counts(left, is_grouped)
        if product == "weight gradient":
            return 1 + torch.stack([x.t() @ y for x, y in zip(left.split(counts), right.split(counts), strict=True)])
        return torch.cat([own @ weight for own, weight in zip(left.split(counts), right, strict=True)])

    return OpCase(f"MXFP8 {'grouped' if is_grouped else 'dense'} {product}", make, fast, plain)


MXFP8_CASES = tuple(_case(product, grouped) for grouped, product in itertools.product((False, True), _PRODUCTS))
