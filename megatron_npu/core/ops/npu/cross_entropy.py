"""The two forward ops of Ascend's vocabulary-parallel loss. They have no autograd.

Their backward op is not used: it keeps an fp32 softmax, and rounds the weight's gradient to 16 bits in a tensor as
large as the weight. Here the softmax replaces the logits a block at a time, and the usual products follow.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.cross_entropy import CrossEntropy, VocabularyShare
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.npu import is_950, on_npu

_LOGITS, _LOSS = "fused_linear_online_max_sum", "fused_cross_entropy_loss_with_max_sum"


def _op(name: str) -> Any:
    """torch_npu 2.7.1 has them without the prefix."""
    return getattr(torch.ops.npu, f"npu_{name}", None) or getattr(torch.ops.npu, name, None)


def has_kernels() -> bool:
    return _op(_LOGITS) is not None and _op(_LOSS) is not None and not is_950()


def _takes(hidden: Tensor, weight: Tensor, share: VocabularyShare) -> bool:
    """Whether the kernels apply. All ranks must agree, because the two versions use different collectives."""
    if not on_npu(hidden) or hidden.numel() == 0:
        return False
    limits = {
        "bf16, since fp16 cannot hold small probabilities": hidden.dtype == weight.dtype == torch.bfloat16,
        "a hidden size below 65535": hidden.shape[1] < 65535,
        "some of the vocabulary on every rank": share.size > (share.ranks - 1) * share.width,
    }
    return within_limits("The loss", limits)


class AscendCrossEntropy(CrossEntropy):
    name = f"npu_{_LOGITS}, npu_{_LOSS}"

    def of_hidden(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, share: VocabularyShare, products: DenseProducts
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not _takes(hidden, weight, share):
            return super().of_hidden(hidden, weight, labels, share, products)
        # Labels are clamped into the range, so it does not matter whether the kernel includes the range's end.
        column, is_own = share.columns(labels)
        most, total, at_label, _, _, logits = _op(_LOGITS)(
            hidden.contiguous(), weight[: share.own], column.view(-1).int(), 0, share.own, True
        )
        if share.ranks > 1:  # `total` and `at_label` are relative to this rank's largest logit
            own_most, most = most, share.largest(most.clone())
            lag = own_most - most
            total, at_label = share.summed(torch.stack([total * lag.exp(), (at_label + lag) * is_own.view(-1)]))
        losses, step = [], max(self.block_elements // share.width, 1)
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            loss, softmax = _op(_LOSS)(most[rows], total[rows], at_label[rows], vocab_parallel_logits=logits[rows])
            # Subtracted in fp32: a confident prediction's small gradient would be lost in 16 bits.
            softmax.scatter_(1, column[rows], softmax.gather(1, column[rows]) - is_own[rows].float())
            logits[rows] = softmax
            losses.append(loss)
            del softmax
        return torch.cat(losses).view(-1, 1), torch.ones_like(total).view(-1, 1), logits
