"""A label's log-probability and the entropy, from logits that are split along the vocabulary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.cross_entropy import VocabularyShare

_BLOCK_ELEMENTS = 2**26  # widened to fp32 at a time
_LEAST_LOG = -1e4  # its exponential is 0 too, and unlike -inf it gives 0 when multiplied by that


def _blocks(logits: Tensor, own: int, temperature: float, shift: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time: logits / temperature - shift, in the dtype of `shift` and without the padding's columns."""
    step = max(_BLOCK_ELEMENTS // logits.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(logits) if own else 0, step)):
        block = logits[rows, :own].to(shift.dtype, copy=True)
        yield rows, block.div_(temperature).sub_(shift[rows]).clamp_(min=_LEAST_LOG)


class _LogProbAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, share: VocabularyShare, temperature: float) -> Tensor:
        wide, (column, is_own) = torch.promote_types(logits.dtype, torch.float32), share.columns(labels)
        largest = logits[:, : share.own].amax(1, keepdim=True) if share.own else logits[:, :1] - torch.inf
        shift = share.largest(largest.to(wide) / temperature)
        # For each row, with z the shifted logits: the sum of exp(z), the sum of z exp(z), and the label's z.
        sums = shift.new_zeros(3, len(logits), 1)
        sums[2] = (logits.gather(1, column).to(wide) / temperature - shift).masked_fill_(~is_own, 0)
        for rows, block in _blocks(logits, share.own, temperature, shift):
            exponentials = block.exp()
            sums[0, rows], sums[1, rows] = exponentials.sum(1, True), block.mul_(exponentials).sum(1, True)
        total, weighted, at_label = share.summed(sums)
        log_total = total.log()
        entropy = log_total - weighted / total
        ctx.save_for_backward(logits, labels, shift + log_total, entropy)
        ctx.share, ctx.temperature = share, temperature
        return torch.cat([at_label - log_total, entropy], 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, normalizer, entropy = ctx.saved_tensors
        (of_log_prob, of_entropy), (column, is_own) = (grad / ctx.temperature).split(1, 1), ctx.share.columns(labels)
        at_label, result = of_log_prob * is_own, torch.zeros_like(logits)
        # By a logit with probability p, the log-probability changes by [is the label] - p, and H by -p (log p + H).
        for rows, log_probs in _blocks(logits, ctx.share.own, ctx.temperature, normalizer):
            probs = log_probs.exp()
            block = log_probs.add_(entropy[rows]).mul_(of_entropy[rows]).add_(of_log_prob[rows]).mul_(probs).neg_()
            result[rows, : ctx.share.own] = block.scatter_(
                1, column[rows], block.gather(1, column[rows]) + at_label[rows]
            )
        return result, None, None, None


def log_prob_and_entropy(logits: Tensor, labels: Tensor, share: VocabularyShare, temperature: float = 1.0) -> Tensor:
    """[n, 2] in at least fp32, from logits [n, vocabulary / tp] and labels [n]. Backward keeps only the logits."""
    return _LogProbAndEntropy.apply(logits, labels, share, temperature)
