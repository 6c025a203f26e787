"""Cross entropy on logits that are split along the vocabulary."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import collectives, parallel_state
from megatron_npu.core.collectives import Group

# Rows are widened to fp32 a block at a time: one that stays in a CPU's cache, or that keeps an accelerator busy.
_BLOCK_ELEMENTS = {True: 2**18, False: 2**26}


def losses_and_gradient_(
    rows: Tensor, target: Tensor, group: Group, vocab_size: int, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The loss and a divisor for each row of logits [n, vocabulary / tp], both [n, 1] in at least fp32.

    `rows` becomes the gradient of that loss times the divisor.
    """
    width = rows.shape[1]
    own = min(max(vocab_size - group.rank * width, 0), width)
    wide = torch.promote_types(rows.dtype, torch.float32)
    wanted = target.reshape(-1, 1) - group.rank * width
    column = wanted.clamp(0, max(own - 1, 0))
    is_own = (column == wanted) & (own > 0)

    # Per row: the sum of exponentials, the target's logit, and the sum of all logits.
    sums = rows.new_zeros(3, len(rows), 1, dtype=wide)
    sums[1] = rows.gather(1, column).masked_fill_(~is_own, 0)
    if smoothing:
        sums[2] = rows[:, :own].sum(1, keepdim=True, dtype=wide)
    rows[:, own:] = -torch.inf
    shift = rows.amax(1, keepdim=True).to(wide)
    shift = collectives.all_reduce(shift, group, dist.ReduceOp.MAX, any_dtype=True).wait()
    if (excess := 2 * vocab_size / torch.finfo(rows.dtype).max) > 1:  # the sum must fit in fp16
        shift += math.log(excess)
    step = max(_BLOCK_ELEMENTS[rows.is_cpu] // width, 1)
    for block, block_shift, total in zip(rows.split(step), shift.split(step), sums[0].split(step), strict=True):
        exponentials = block.to(wide).sub_(block_shift).exp_()
        torch.sum(exponentials, 1, keepdim=True, out=total)
        if exponentials is not block:
            block.copy_(exponentials)
    at_target = (sums[1] - shift).exp_().masked_fill_(~is_own, 0)
    total, target_logit, all_logits = collectives.all_reduce(sums, group, any_dtype=True).wait()

    # Megatron spreads the smoothing over the other classes, hence V / (V - 1).
    smoothing *= vocab_size / max(vocab_size - 1, 1)
    if smoothing:
        rows[:, :own].sub_(total * (smoothing / vocab_size))
    # Subtracted in fp32: a confident prediction's small gradient would be lost in 16 bits.
    at_target -= total * (1 - smoothing + smoothing / vocab_size)
    rows.scatter_(1, column, torch.where(is_own, at_target.to(rows.dtype), rows.gather(1, column)))
    expected_logit = (1 - smoothing) * target_logit + smoothing / vocab_size * all_logits
    return total.log() + (shift - expected_logit), total


def require_known_labels(target: Tensor, vocab_size: int) -> None:
    """Checked on the device, without a wait."""
    torch._assert_async(
        (target < vocab_size).all(),
        f"a label is outside the vocabulary of {vocab_size}; use the tokenizer that made the data, or a larger size",
    )


class _CrossEntropy(torch.autograd.Function):
    """Keeps one tensor in the logits' dtype, and turns it into the gradient in place."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float, group: Group, vocab_size: int, overwrite: bool
    ) -> Tensor:
        width = logits.shape[-1]
        rows = logits.detach().reshape(-1, width) if overwrite else logits.reshape(-1, width).clone()
        losses, divisor = losses_and_gradient_(rows, target, group, vocab_size, smoothing)
        ctx.save_for_backward(rows, divisor)
        ctx.shape = logits.shape
        return losses.view(target.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, divisor = ctx.saved_tensors
        return rows.mul_(grad.reshape(-1, 1) / divisor).view(ctx.shape), None, None, None, None, None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: Group | None = None,
    vocab_size: int | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """The fp32 loss of each token, from logits [..., vocabulary / tp]. A negative label has none.

    Columns from `vocab_size` on are padding, and stay out of the softmax. `overwrite_logits` saves a copy of them.
    """
    group = group or parallel_state.get_group("tp")
    vocab_size = vocab_size or vocab_parallel_logits.shape[-1] * group.size
    require_known_labels(target, vocab_size)
    losses = _CrossEntropy.apply(vocab_parallel_logits, target, label_smoothing, group, vocab_size, overwrite_logits)
    return losses.masked_fill(target < 0, 0)
