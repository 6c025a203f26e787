"""MXFP8: blocks of 32 values along the contracted axis share a power of two, and each value has 8 bits."""

import dataclasses

import torch
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.matmul import DenseProducts, matmul

BLOCK = 32
_EXPONENT_BITS, _FRACTION_BITS, _BIAS, _NAN_SCALE = 0x7F800000, 23, 127, 255  # of fp32; E8M0 has the same bias


@dataclasses.dataclass(frozen=True)
class Float8:
    dtype: torch.dtype
    fraction_bits: int
    least_exponent: int
    greatest_exponent: int
    largest: float


E4M3 = Float8(torch.float8_e4m3fn, 3, -6, 8, 448.0)
E5M2 = Float8(torch.float8_e5m2, 2, -14, 15, 57344.0)


@dataclasses.dataclass(frozen=True)
class Formats:
    forward: Float8  # of inputs and weights
    gradient: Float8


FORMATS = {"E4M3": Formats(E4M3, E4M3), "E5M2": Formats(E5M2, E5M2), "HYBRID": Formats(E4M3, E5M2)}


def as_16_bits(tensor: Tensor) -> Tensor:
    """The kernels take no fp32."""
    return tensor if tensor.dtype.itemsize == 2 else tensor.bfloat16()


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent * 2**_FRACTION_BITS).clamp_(min=2 ** (_FRACTION_BITS - 1)).view(torch.float32)


def _scaled_blocks(tensor: Tensor, kind: Float8) -> tuple[Tensor, Tensor]:
    """The 8-bit values of [..., K] as fp32 [..., blocks, 32], and each block's biased exponent.

    It rounds by arithmetic, since the devices that need emulation cannot cast to a float8 type.
    """
    padded = torch.nn.functional.pad(as_16_bits(tensor).float(), (0, -tensor.shape[-1] % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK))
    peaks = blocks.abs().amax(-1, keepdim=True)
    exponents = (peaks.view(torch.int32) & _EXPONENT_BITS) // 2**_FRACTION_BITS
    scales = (exponents - kind.greatest_exponent).clamp_(min=0)
    # Clamping would turn an infinity into a number, and hide a run's divergence.
    is_lost = exponents == _NAN_SCALE
    values = blocks * _power_of_two(2 * _BIAS - scales).masked_fill_(is_lost, torch.nan)
    values.clamp_(-kind.largest, kind.largest)
    steps = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    steps.clamp_(min=2.0**kind.least_exponent).mul_(2.0**-kind.fraction_bits)
    return values.div_(steps).round_().mul_(steps), scales.masked_fill_(is_lost, _NAN_SCALE)


def rounded(tensor: Tensor, kind: Float8) -> Tensor:
    """Rounded to MXFP8: exact in bf16 for a bf16 input, else fp32. A block that is not finite is NaN."""
    values, scales = _scaled_blocks(tensor, kind)
    numbers = values.mul_(_power_of_two(scales)).flatten(-2)[..., : tensor.shape[-1]]
    return numbers.to(torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32).contiguous()


@dataclasses.dataclass(frozen=True)
class MXDenseProducts(DenseProducts):
    """Each of the three products quantises its factors anew, along the axis that it sums over."""

    formats: Formats
    name = "emulated MXFP8"

    def product(self, left: Tensor, right: Tensor, left_kind: Float8, right_kind: Float8, dtype: torch.dtype) -> Tensor:
        """[M, K] x [K, N], with blocks along K, summed in fp32 and returned as `dtype`."""
        if 0 in (*left.shape, *right.shape):
            return left.new_zeros(len(left), right.shape[1], dtype=dtype)
        left, right = rounded(left, left_kind), rounded(right.t(), right_kind).t()
        if not left.dtype == right.dtype == dtype:
            left, right = left.float(), right.float()
        return matmul(left, right).to(dtype)

    def forward(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        result = self.product(rows, weight.t(), self.formats.forward, self.formats.forward, rows.dtype)
        return result if out is None else out.copy_(result)

    def input_grad(self, grad_output: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        result = self.product(grad_output, weight, self.formats.gradient, self.formats.forward, grad_output.dtype)
        return result if out is None else out.copy_(result)

    def weight_grad(self, rows: Tensor, grad_output: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.product(grad_output.t(), rows, self.formats.gradient, self.formats.forward, dtype or rows.dtype)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor) -> None:
        total += self.weight_grad(rows, grad_output, total.dtype)


@dataclasses.dataclass(frozen=True)
class MXGroupedProducts(GroupedProducts):
    formats: Formats
    unquantized: GroupedProducts = dataclasses.field(default_factory=GroupedProducts)  # multiplies the rounded numbers
    name = "emulated MXFP8"

    def product(self, rows: Tensor, weights: Tensor, groups: RowGroups, kind: Float8) -> Tensor:
        if len(rows) == 0:
            return rows.new_empty(0, weights.shape[2])
        matrices = rounded(weights.mT, self.formats.forward).mT
        return self.unquantized.forward(rounded(rows, kind), matrices, groups).to(rows.dtype)

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return self.product(rows, weights, groups, self.formats.forward)

    def input_grad(self, grad_output: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return self.product(grad_output, weights.mT, groups, self.formats.gradient)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        """The blocks run along the tokens, and start again at each expert."""
        dense = MXDenseProducts(self.formats)
        for expert, own in groups.occupied():
            dense.add_weight_grad_(total[expert].t(), rows[own], grad_output[own])
