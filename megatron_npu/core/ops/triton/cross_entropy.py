"""Cross entropy in place. One kernel computes the softmax's statistics, and a second one writes the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_npu.core.ops.cross_entropy import CrossEntropy, VocabularyShare
from megatron_npu.core.ops.triton import blocks, launch, power_of_two, takes

_COLUMNS = 8192


@triton.jit
def _softmax_statistics(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    row_stride: tl.tensor,
    first: tl.tensor,
    own: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Per row: the largest logit, the sum of exponentials relative to that, and the label's logit if it is here."""
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    start = logits + row * row_stride
    most, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    for done in range(0, own, BLOCK):
        column = done + tl.arange(0, BLOCK)
        x = tl.load(start + column, mask=column < own, other=-float("inf")).to(tl.float32)
        new_most = tl.maximum(most, tl.max(x, 0))
        shift = tl.where(new_most == -float("inf"), 0.0, new_most)
        total = total * tl.exp(most - shift) + tl.sum(tl.exp(x - shift), 0)
        most = new_most
    label = tl.load(labels + row) - first
    at_label = tl.load(start + label, mask=(label >= 0) & (label < own), other=0.0).to(tl.float32)
    tl.store(statistics + row, most)
    tl.store(statistics + count + row, total)
    tl.store(statistics + 2 * count + row, at_label)


@triton.jit
def _cross_entropy_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    divisors: tl.tensor,
    headroom: tl.tensor,
    row_stride: tl.tensor,
    first: tl.tensor,
    own: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    most, total = tl.load(statistics + row), tl.load(statistics + count + row)
    divisor = total * tl.exp(tl.zeros((), tl.float32) - headroom)
    x = tl.load(logits + row * row_stride + column, mask=column < own, other=-float("inf")).to(tl.float32)
    is_label = (column == tl.load(labels + row) - first) & (column < own)
    grad = tl.exp(x - most - headroom) - tl.where(is_label, divisor, 0.0)
    tl.store(logits + row * row_stride + column, grad, mask=column < width)
    if tl.program_id(1) == 0:
        tl.store(losses + row, tl.log(total) + (most - tl.load(statistics + 2 * count + row)))
        tl.store(divisors + row, divisor)


class TritonCrossEntropy(CrossEntropy):
    name = "Triton"

    def of_logits_(
        self, logits: Tensor, labels: Tensor, share: VocabularyShare, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        # The answer is the same on every rank, as it must be: the two versions differ in their collectives.
        is_dense = logits.stride(1) == 1 or share.width == 1
        if not takes("The loss", logits, no_label_smoothing=not smoothing, logits_that_are_not_transposed=is_dense):
            return super().of_logits_(logits, labels, share, smoothing)
        (count, width), labels = logits.shape, labels.contiguous()
        statistics, sizes = logits.new_empty(3, count, dtype=torch.float32), (logits.stride(0), share.first, share.own)
        block = power_of_two(width, _COLUMNS)
        launch(_softmax_statistics, (count,), logits, labels, statistics, *sizes, block, num_warps=8)
        if share.ranks > 1:
            most = share.largest(statistics[0].clone())
            statistics[1] *= (statistics[0] - most).exp_()
            statistics[0] = most
            share.summed(statistics[1:])
        losses, divisors = statistics.new_empty(count, 1), statistics.new_empty(count, 1)
        tensors, headroom = (logits, labels, statistics, losses, divisors), float(share.headroom(logits.dtype))
        grid = count, blocks(width, block)
        launch(_cross_entropy_gradient, grid, *tensors, headroom, *sizes, width, block, num_warps=8)
        return losses, divisors
