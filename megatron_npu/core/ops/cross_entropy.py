"""Cross entropy on one rank's shard of the vocabulary. The logits are overwritten with their gradient."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.numerics import sum_dtype


@dataclasses.dataclass(frozen=True)
class VocabularyShare:
    """Each of `ranks` has `width` columns. Token ids from `size` on are padding, and stay out of the softmax."""

    size: int
    width: int
    rank: int = 0
    ranks: int = 1
    largest: Callable[[Tensor], Tensor] = Tensor.contiguous  # an in-place all-reduce, as is `summed`
    summed: Callable[[Tensor], Tensor] = Tensor.contiguous

    @property
    def first(self) -> int:
        return self.rank * self.width

    @property
    def own(self) -> int:
        return min(max(self.size - self.first, 0), self.width)

    def columns(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each label, a valid column [n, 1], and whether the label lies in this rank's shard."""
        wanted = labels.reshape(-1, 1) - self.first
        column = wanted.clamp(0, max(self.own - 1, 0))
        return column, (column == wanted) & (self.own > 0)

    def headroom(self, dtype: torch.dtype) -> float:
        """An extra amount to subtract from the logits, so that the sum of exponentials fits in fp16."""
        return max(math.log(2 * self.size / torch.finfo(dtype).max), 0)


class CrossEntropy:
    """Both methods return each row's loss and a divisor, [n, 1] in at least fp32.

    Afterwards, the gradient of the logits is the overwritten logits divided by that divisor.
    """

    name = "torch"
    block_elements = 2**26  # widened to fp32 at a time: enough to keep an accelerator busy

    def of_logits_(
        self, logits: Tensor, labels: Tensor, share: VocabularyShare, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """`logits` are [n, width]."""
        own, wide = share.own, sum_dtype(logits)
        column, is_own = share.columns(labels)

        # Per row: the sum of exponentials, the label's logit, and the sum of all logits.
        sums = logits.new_zeros(3, len(logits), 1, dtype=wide)
        sums[1] = logits.gather(1, column).masked_fill_(~is_own, 0)
        if smoothing:
            sums[2] = logits[:, :own].sum(1, keepdim=True, dtype=wide)
        logits[:, own:] = -torch.inf
        shift = share.largest(logits.amax(1, keepdim=True).to(wide))
        if headroom := share.headroom(logits.dtype):
            shift += headroom
        step = max(self.block_elements // share.width, 1)
        for block, block_shift, total in zip(logits.split(step), shift.split(step), sums[0].split(step), strict=True):
            exponentials = block.to(wide).sub_(block_shift).exp_()
            torch.sum(exponentials, 1, keepdim=True, out=total)
            if exponentials is not block:
                block.copy_(exponentials)
        at_label = (sums[1] - shift).exp_().masked_fill_(~is_own, 0)
        total, label_logit, all_logits = share.summed(sums)

        # Megatron spreads the smoothing over the other classes, hence V / (V - 1).
        smoothing *= share.size / max(share.size - 1, 1)
        if smoothing:
            logits[:, :own].sub_(total * (smoothing / share.size))
        # Subtracted in fp32: a confident prediction's small gradient would be lost in 16 bits.
        at_label -= total * (1 - smoothing + smoothing / share.size)
        logits.scatter_(1, column, torch.where(is_own, at_label.to(logits.dtype), logits.gather(1, column)))
        expected_logit = (1 - smoothing) * label_logit + smoothing / share.size * all_logits
        return total.log() + (shift - expected_logit), total

    def of_hidden(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, share: VocabularyShare, products: DenseProducts
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Includes the output layer. The third result is the logits, which may lack the padding columns."""
        logits = products.forward(hidden, weight)
        return *self.of_logits_(logits, labels, share), logits
