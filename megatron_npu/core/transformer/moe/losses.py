"""The router's losses. Each rank computes its tokens' part; the parts of a micro-batch add up to the whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.ops.numerics import at_least_fp32
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler
from megatron_npu.core.transformer.moe.routed_tokens import RoutedTokens


class LossPart(NamedTuple):
    """A loss to log: the sum of `terms`, times `factor`. The sum is taken later, for many passes at once."""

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


def _summed(counts: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return counts
    return collectives.all_reduce(counts.clone(), group, what="the router's token counts").wait()


def with_balance_loss(
    output: Tensor, scores: Tensor, counts: Tensor, topk: int, group: Group, weight: float, length: int
) -> tuple[Tensor, LossPart]:
    """Passes `output` on, and in backward acts as if `weight` times the balance loss had been added to the loss.

    The balance loss is the mean over sequences of E * sum_e(share of choices * mean score). The ranks of `group` each
    hold part of every sequence: `scores` are [this rank's part of `length`, sequences, E], and `counts` [sequences, E].
    """
    (_, sequences, experts), counts = scores.shape, _summed(counts, group)
    factor = experts / (topk * max(length, 1) ** 2 * max(sequences, 1))
    part = LossPart(scores.detach().sum(0) * counts, factor)
    return _WithBalanceLoss.apply(output, scores, counts, factor * weight), part


def with_balance_loss_of_records(
    output: Tensor, scores: Tensor, chosen: Tensor, tokens: RoutedTokens, group: Group, weight: float
) -> tuple[Tensor, LossPart]:
    """`with_balance_loss` for packed records. `scores` are [tokens, E]; `chosen` [tokens, topk] is E if dropped."""
    (records, lengths), experts = tokens.records, scores.shape[1]
    cells = (chosen + records[:, None] * (experts + 1)).view(-1)
    counts = cells.new_zeros(len(lengths) * (experts + 1)).scatter_add_(0, cells.long(), torch.ones_like(cells))
    counts = _summed(counts, group).view(-1, experts + 1)[:, :experts]
    slopes = (counts.to(scores.dtype) / lengths.to(scores.dtype).square()[:, None]).index_select(0, records)
    factor = experts / (chosen.shape[1] * max(len(lengths), 1))
    part = LossPart((scores.detach() * slopes).sum(0), factor)
    return _WithBalanceLoss.apply(output, scores, slopes, factor * weight), part


def z_loss_part(logits: Tensor, all_tokens: int) -> Tensor:
    return at_least_fp32(logits).logsumexp(-1).square().sum() / max(all_tokens, 1)
