"""Cross entropy on logits that are split along the vocabulary."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import parallel_state
from megatron_npu.core.ops.cross_entropy import CrossEntropy, VocabularyShare
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.numerics import scale_
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.tensor_parallel.vocabulary import require_within_vocabulary


def vocabulary_share(size: int, width: int, group: Group) -> VocabularyShare:
    def largest(values: Tensor) -> Tensor:
        return collectives.all_reduce(values, group, dist.ReduceOp.MAX, "the largest logits", any_dtype=True).wait()

    def summed(values: Tensor) -> Tensor:
        return collectives.all_reduce(values, group, what="the sums of the softmax", any_dtype=True).wait()

    return VocabularyShare(size, width, group.rank, group.size, largest, summed)


class _CrossEntropy(torch.autograd.Function):
    """Keeps one tensor in the logits' dtype, and turns it into the gradient in place."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        kernel: CrossEntropy,
        share: VocabularyShare,
        smoothing: float,
        overwrite: bool,
    ) -> Tensor:
        width = logits.shape[-1]
        rows = logits.detach().reshape(-1, width) if overwrite else logits.reshape(-1, width).clone()
        losses, divisor = kernel.of_logits_(rows, target, share, smoothing)
        ctx.save_for_backward(rows, divisor)
        ctx.shape = logits.shape
        return losses.view(target.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, divisor = ctx.saved_tensors
        return scale_(rows, grad.reshape(-1, 1) / divisor).view(ctx.shape), None, None, None, None, None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: Group | None = None,
    vocab_size: int | None = None,
    overwrite_logits: bool = False,
    kernel: CrossEntropy | None = None,
) -> Tensor:
    """The fp32 loss of each token, from logits [..., vocabulary / tp]. A negative label has a loss of 0.

    Columns from `vocab_size` on are padding, and stay out of the softmax. `overwrite_logits` reuses the logits' memory
    instead of copying them.
    """
    group = group or parallel_state.get_group("tp")
    vocab_size = vocab_size or vocab_parallel_logits.shape[-1] * group.size
    require_within_vocabulary(target, vocab_size, "label", may_be_negative=True)
    kernel = kernel or choose_kernels(vocab_parallel_logits.dtype, level=0 if label_smoothing else 1).cross_entropy
    share = vocabulary_share(vocab_size, vocab_parallel_logits.shape[-1], group)
    losses = _CrossEntropy.apply(vocab_parallel_logits, target, kernel, share, label_smoothing, overwrite_logits)
    return losses.masked_fill(target < 0, 0)
