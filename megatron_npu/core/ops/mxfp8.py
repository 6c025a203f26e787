"""MXFP8: each value has 8 bits, and blocks of 32 values along the contracted axis share a power-of-two scale."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.matmul import DenseProducts, matmul
from megatron_npu.core.ops.weight_copies import is_reusing, kept_copy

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


def cut_block_problems(what: str, width: int, ranks: int) -> Iterator[str]:
    """A rank's shard of a summed axis must be whole blocks, or its scales would differ from those on one rank."""
    if ranks > 1 and width % ranks == 0 and (share := width // ranks) % BLOCK:
        yield (
            f"tensor parallelism of {ranks} leaves each rank {share} features of {what}, which would cut MXFP8's "
            f"blocks of {BLOCK} and so change the result; lower its size, or use a width that {BLOCK * ranks} divides"
        )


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


Factor = tuple[Tensor, ...]  # a quantised matrix, or a stack of them, as its product takes it
Quantizer = Callable[[Tensor, int, Float8], Factor]  # the axis of the blocks is -1 or -2


def emulated_factor(matrices: Tensor, axis: int, kind: Float8) -> Factor:
    return (rounded(matrices, kind) if axis == -1 else rounded(matrices.mT, kind).mT,)


@dataclasses.dataclass(frozen=True)
class _Quantizing:
    """Each of the three products quantises its factors along the axis that it sums over."""

    formats: Formats
    _: dataclasses.KW_ONLY
    quantizes_weight_grad: bool = True
    reuses_weights: bool = False  # inside `reusing_quantized_weights`

    def _weight_factor(self, matrices: Tensor, quantize: Quantizer) -> Factor:
        kind = self.formats.forward
        if self.reuses_weights and is_reusing():
            return kept_copy(matrices, (quantize, kind), lambda weight: quantize(weight, -2, kind))
        return quantize(matrices, -2, kind)


@dataclasses.dataclass(frozen=True)
class MXDenseProducts(_Quantizing, DenseProducts):
    unquantized: DenseProducts = dataclasses.field(default_factory=DenseProducts)
    name = "emulated MXFP8"

    def plain(self) -> DenseProducts:
        return self.unquantized

    def quantizer(self, like: Tensor) -> Quantizer:
        return emulated_factor

    def multiply(self, left: Factor, right: Factor, dtype: torch.dtype) -> Tensor:
        """[M, K] x [K, N], summed in fp32 and returned as `dtype`."""
        (first,), (second,) = left, right
        if not first.dtype == second.dtype == dtype:
            first, second = first.float(), second.float()
        return matmul(first, second).to(dtype)

    def product(self, left: Tensor, right: Tensor, left_kind: Float8, right_kind: Float8, dtype: torch.dtype) -> Tensor:
        if 0 in (*left.shape, *right.shape):
            return left.new_zeros(len(left), right.shape[1], dtype=dtype)
        quantize = self.quantizer(left)
        return self.multiply(quantize(left, -1, left_kind), quantize(right, -2, right_kind), dtype)

    def _times_weight(self, rows: Tensor, kind: Float8, matrix: Tensor, out: Tensor | None) -> Tensor:
        if 0 in (*rows.shape, *matrix.shape):
            result = rows.new_zeros(len(rows), matrix.shape[1])
        else:
            quantize = self.quantizer(rows)
            result = self.multiply(quantize(rows, -1, kind), self._weight_factor(matrix, quantize), rows.dtype)
        return result if out is None else out.copy_(result)

    def forward(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return self._times_weight(rows, self.formats.forward, weight.t(), out)

    def input_grad(self, grad_output: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return self._times_weight(grad_output, self.formats.gradient, weight, out)

    def weight_grad(self, rows: Tensor, grad_output: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not self.quantizes_weight_grad:
            return self.unquantized.weight_grad(rows, grad_output).to(dtype or rows.dtype)
        return self.product(grad_output.t(), rows, self.formats.gradient, self.formats.forward, dtype or rows.dtype)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor) -> None:
        if self.quantizes_weight_grad:
            total += self.weight_grad(rows, grad_output, total.dtype)
        else:
            self.unquantized.add_weight_grad_(total, rows, grad_output)


@dataclasses.dataclass(frozen=True)
class MXGroupedProducts(_Quantizing, GroupedProducts):
    unquantized: GroupedProducts = dataclasses.field(default_factory=GroupedProducts)  # multiplies the rounded numbers
    stacks: tuple[Tensor, ...] = dataclasses.field(default=(), compare=False, repr=False)
    name = "emulated MXFP8"

    def plain(self) -> GroupedProducts:
        return self.unquantized

    def for_stacks(self, *stacks: Tensor) -> GroupedProducts:
        return dataclasses.replace(self, stacks=stacks)

    def _experts_factor(self, weights: Tensor, quantize: Quantizer) -> Factor:
        """Slices the quantised copy of all experts, because the range of experts may differ between micro-batches."""
        for stack in self.stacks if self.reuses_weights and is_reusing() else ():
            first = (weights.data_ptr() - stack.data_ptr()) // (stack.nbytes // len(stack))
            if 0 <= first < len(stack):
                whole = (
                    stack if (stack.shape[1:], stack.stride()) == (weights.shape[1:], weights.stride()) else stack.mT
                )
                return tuple(part[first : first + len(weights)] for part in self._weight_factor(whole, quantize))
        return self._weight_factor(weights, quantize)

    def product(self, rows: Tensor, weights: Tensor, groups: RowGroups, kind: Float8) -> Tensor:
        if len(rows) == 0:
            return rows.new_empty(0, weights.shape[2])
        (matrices,) = self._experts_factor(weights, emulated_factor)
        return self.unquantized.forward(rounded(rows, kind), matrices, groups).to(rows.dtype)

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return self.product(rows, weights, groups, self.formats.forward)

    def input_grad(self, grad_output: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        return self.product(grad_output, weights.mT, groups, self.formats.gradient)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        """The blocks run along the tokens, and start again at each expert."""
        if not self.quantizes_weight_grad:
            self.unquantized.add_weight_grad_(total, rows, grad_output, groups)
            return
        dense = MXDenseProducts(self.formats)
        for expert, own in groups.occupied() if len(rows) else ():
            dense.add_weight_grad_(total[expert].t(), rows[own], grad_output[own])


def how_computed(products: DenseProducts) -> str:
    """A phrase for the start-up log that says whether MXFP8 is emulated."""
    if type(products) is MXDenseProducts:
        return "emulated, which is exact but slower than no quantisation"
    return "on Ascend's FP8 kernels"
