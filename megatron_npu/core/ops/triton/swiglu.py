"""Weighted SwiGLU in one pass over memory each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_npu.core.ops.swiglu import GateShape, Gradients, SwiGLU
from megatron_npu.core.ops.triton import blocks, launch, power_of_two, takes

_TILE = 2048  # elements


@triton.jit
def _shaped(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, OFFSET: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if LIMIT is not None:  # by comparisons, which keep a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate, up + OFFSET


@triton.jit
def _swiglu(
    hidden: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < count) & (column < WIDTH)
    gate = tl.load(hidden + row * 2 * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(hidden + row * 2 * WIDTH + WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    gate, up = _shaped(gate, up, LIMIT, OFFSET)
    value = gate * tl.sigmoid(SLOPE * gate) * up
    if weights is not None:
        value *= tl.load(weights + row, mask=row < count, other=0.0).to(tl.float32)
    tl.store(result + row * WIDTH + column, value, mask=inside)


@triton.jit
def _swiglu_backward(
    grad: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    grad_hidden: tl.tensor,
    grad_weights: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Each program covers whole rows, because the gradient of a row's weight is a sum over the row."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    weight = tl.full((ROWS, 1), 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(weights + row, mask=row < count, other=0.0).to(tl.float32)
    along = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside, at_gate = (row < count) & (column < WIDTH), row * 2 * WIDTH + column
        gate = tl.load(hidden + at_gate, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(hidden + at_gate + WIDTH, mask=inside, other=0.0).to(tl.float32)
        incoming = tl.load(grad + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        to_gate = incoming * weight
        to_up = to_gate
        if LIMIT is not None:
            to_gate = tl.where(gate > LIMIT, 0.0, to_gate)
            to_up = tl.where(tl.abs(up) > LIMIT, 0.0, to_up)
        gate, up = _shaped(gate, up, LIMIT, OFFSET)
        sigmoid = tl.sigmoid(SLOPE * gate)
        silu = gate * sigmoid
        along += incoming * silu * up
        tl.store(grad_hidden + at_gate, to_gate * up * (sigmoid + SLOPE * silu * (1 - sigmoid)), mask=inside)
        tl.store(grad_hidden + at_gate + WIDTH, to_up * silu, mask=inside)
        if result is not None:
            tl.store(result + row * WIDTH + column, silu * up * weight, mask=inside)
    if weights is not None:
        tl.store(grad_weights + row, tl.sum(along, 1)[:, None], mask=row < count)


def _takes(hidden: Tensor, weights: Tensor | None) -> bool:
    return takes(
        "SwiGLU",
        *(hidden,) if weights is None else (hidden, weights),
        an_even_width=hidden.dim() > 0 and hidden.shape[-1] % 2 == 0,
        one_weight_for_each_row=weights is None or weights.shape == (*hidden.shape[:-1], 1),
    )


def _sizes(hidden: Tensor) -> tuple[int, int, int, int]:
    """The rows and the width of the result, and those of a tile."""
    columns = power_of_two(hidden.shape[-1] // 2, most=256)
    return hidden.shape[:-1].numel(), hidden.shape[-1] // 2, _TILE // columns, columns


class TritonSwiGLU(SwiGLU):
    name = "Triton"

    def __init__(self, shape: GateShape | None = None, portable: SwiGLU | None = None) -> None:
        self.shape, self.portable = shape or GateShape(), portable or SwiGLU()

    def shaped(self, shape: GateShape, portable: SwiGLU) -> SwiGLU:
        return TritonSwiGLU(shape, portable)

    def forward(self, hidden: Tensor, weights: Tensor | None) -> Tensor:
        if not _takes(hidden, weights):
            return self.portable.forward(hidden, weights)
        count, width, rows, columns = sizes = _sizes(hidden)
        result, weights = hidden.new_empty(*hidden.shape[:-1], width), None if weights is None else weights.contiguous()
        grid = blocks(count, rows), blocks(width, columns)
        launch(_swiglu, grid, hidden.contiguous(), weights, result, *sizes, *self.shape)
        return result

    def backward(self, grad: Tensor, hidden: Tensor, weights: Tensor | None, with_result: bool = True) -> Gradients:
        if not _takes(hidden, weights):
            return self.portable.backward(grad, hidden, weights, with_result)
        grad, hidden, sizes = grad.contiguous(), hidden.contiguous(), _sizes(hidden)
        weights = None if weights is None else weights.contiguous()
        results = (
            torch.empty_like(hidden),
            None if weights is None else torch.empty_like(weights),
            hidden.new_empty(grad.shape) if with_result else None,
        )
        grid = (blocks(sizes[0], sizes[2]),)
        launch(_swiglu_backward, grid, grad, hidden, weights, *results, *sizes, *self.shape, num_warps=8)
        return results
