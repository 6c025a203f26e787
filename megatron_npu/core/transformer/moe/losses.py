"""The router's losses. Each rank computes its tokens' part; the parts of a micro-batch add up to the whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.ops.numerics import at_least_fp32
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler


class LossPart(NamedTuple):
    """A loss to log: the sum of `terms`, times `factor`. That is computed later, for many passes at once."""

    terms: Tensor
    factor: float = 1.0


class _WithBalanceLoss(torch.autograd.Function):
    """The loss is linear in the scores, so its gradient needs only the counts."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, scores: Tensor, counts: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(counts)
        ctx.factor, ctx.shape, ctx.dtype = factor, scores.shape, scores.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (counts,), scale = ctx.saved_tensors, MoEAuxLossAutoScaler.main_loss_backward_scale
        if isinstance(scale, Tensor):
            slope = scale.to(ctx.dtype) * ctx.factor
        else:
            slope = counts.new_full((), scale * ctx.factor, dtype=ctx.dtype)
        return grad_output, (counts * slope).expand(ctx.shape), None, None


def with_balance_loss(
    output: Tensor, scores: Tensor, counts: Tensor, topk: int, sharers: Group, weight: float
) -> tuple[Tensor, LossPart]:
    """Passes `output` on, and in backward acts as if `weight` times the balance loss had been added to the loss.

    That is the mean over sequences of E * sum_e(share of choices * mean score). `scores` are [s / sharers, sequences,
    E], and `counts` [sequences, E].
    """
    length, sequences, experts = scores.shape
    if sharers.size > 1:
        counts = collectives.all_reduce(counts.clone(), sharers, what="the router's token counts").wait()
    factor = experts / (topk * max(length * sharers.size, 1) ** 2 * max(sequences, 1))
    part = LossPart(scores.detach().sum(0) * counts, factor)
    return _WithBalanceLoss.apply(output, scores, counts, factor * weight), part


def z_loss_part(logits: Tensor, sharers: Group) -> Tensor:
    return at_least_fp32(logits).logsumexp(-1).square().sum() / max(len(logits) * sharers.size, 1)
