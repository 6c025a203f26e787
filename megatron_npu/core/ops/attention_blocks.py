"""Attention within one block, without autograd. Forward returns the log-sum-exp, and backward takes the merged one.

Tensors are [s, b, heads, d]. A log-sum-exp is [s, b, heads], in at least fp32, and is -inf for a query that sees no
key. A strip is a range of a block's queries, with the keys that they can see.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from megatron_npu.core.ops.attention_pattern import Band, Pattern
from megatron_npu.core.ops.numerics import at_least_fp32

Grads = tuple[Tensor, Tensor, Tensor]  # of the queries, the keys and the values
_MOST_SCORES = 2**26  # the most scores that are materialised at a time


@dataclasses.dataclass(frozen=True)
class Problem:
    """A block's inputs. Only the scale, the cap and the dropout of `pattern` are used."""

    query: Tensor
    key: Tensor
    value: Tensor
    pattern: Pattern
    band: Band
    mask: Tensor | None = None  # [b or 1, heads or 1, queries or 1, keys]; True hides a key within the band

    def part(self, queries: slice, keys: slice, band: Band) -> "Problem":
        mask = self.mask
        if mask is not None:
            mask = mask[..., queries if mask.shape[-2] > 1 else slice(None), keys]
        return Problem(self.query[queries], self.key[keys], self.value[keys], self.pattern, band, mask)

    def full_mask(self) -> Tensor | None:
        """The band and the mask as one [queries, keys] mask. It is too large for a whole block, so use it on strips."""
        rows, columns, mask = len(self.query), len(self.key), self.mask
        if self.band.causal:
            future = self.query.new_ones(rows, columns, dtype=torch.bool).triu_(columns - rows + 1)
            mask = future if mask is None else mask | future
        if self.band.before is not None:
            past = self.query.new_ones(rows, columns, dtype=torch.bool).tril_(columns - rows - self.band.before - 1)
            mask = past if mask is None else mask | past
        return None if mask is None else mask[(None,) * (4 - mask.dim())]


class Merged(NamedTuple):
    """The merged result of all blocks for some queries, and its gradients. Here `lse` is 0 where no key was seen."""

    context: Tensor
    lse: Tensor
    grad: Tensor
    grad_lse: Tensor | None = None

    def of(self, queries: slice) -> "Merged":
        grad_lse = None if self.grad_lse is None else self.grad_lse[queries]
        return Merged(self.context[queries], self.lse[queries], self.grad[queries], grad_lse)

    def mean_grad(self) -> Tensor:
        """The term that the softmax's backward pass subtracts from each weight's gradient: sum(grad * context)."""
        mean = (at_least_fp32(self.grad) * at_least_fp32(self.context)).sum(-1)
        return mean if self.grad_lse is None else mean - self.grad_lse


def fully_masked_queries(mask: Tensor) -> Tensor:
    """The queries that see no key, to broadcast over [s, b, heads]."""
    return mask.all(-1).permute(2, 0, 1)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Folds the heads that share a key head into the rows of one matmul."""
    return rearrange(at_least_fp32(x), "s b (groups heads) d -> b groups (heads s) d", groups=groups)


def _by_token(x: Tensor, length: int) -> Tensor:
    return rearrange(x, "b groups (heads s) d -> s b (groups heads) d", s=length)


def _scores(strip: Problem, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
    """The scores, with -inf where masked, and their derivative with respect to query . key."""
    scale, cap = strip.pattern.scale, strip.pattern.cap
    scores = (query @ key.mT).mul_(scale / (cap or 1))
    slope = scale * (1 - scores.tanh_().square()) if cap else scale
    if cap:
        scores.mul_(cap)
    if (mask := strip.full_mask()) is not None:
        scores.view(len(scores), -1, len(strip.query), len(strip.key)).masked_fill_(mask, -torch.inf)
    return scores, slope


def _dropout_factors(weights: Tensor, dropout: float) -> Tensor:
    return torch.nn.functional.dropout(torch.ones_like(weights), dropout)


class BlockKernel:
    """The plain-torch version, which works through a block one strip at a time.

    A subclass overrides `forward` and `backward` for whole blocks, or `_forward` and `_backward` for strips.
    """

    def forward(self, block: Problem) -> tuple[Tensor, Tensor]:
        """The context and its log-sum-exp."""
        contexts, lses = zip(*(self._forward(strip) for _, _, strip in self._strips(block)), strict=True)
        return (contexts[0], lses[0]) if len(lses) == 1 else (torch.cat(contexts), torch.cat(lses))

    def backward(self, block: Problem, merged: Merged) -> Grads:
        """This block's part of the gradients. With dropout, the caller must restore the random state of `forward`."""
        if len(strips := list(self._strips(block))) == 1 and len(strips[0][2].key) == len(block.key):
            return self._backward(strips[0][2], merged)
        inputs = block.query, block.key, block.value
        grad_query, grad_key, grad_value = (torch.zeros_like(x, dtype=merged.lse.dtype) for x in inputs)
        for queries, keys, strip in strips:
            totals = grad_query[queries], grad_key[keys], grad_value[keys]
            for total, grad in zip(totals, self._backward(strip, merged.of(queries)), strict=True):
                total.add_(grad)
        return grad_query, grad_key, grad_value

    def merge_(self, context: Tensor, lse: Tensor, block_context: Tensor, block_lse: Tensor) -> None:
        """Add a block's result to that of earlier ones, whose `lse` is finite."""
        # Not `logaddexp`: torch_npu has computed it from both exponentials, which overflow once a score passes 88.
        lead = block_lse - lse
        context.lerp_(block_context.to(context.dtype), lead.sigmoid().unsqueeze(-1))
        lse.copy_(torch.maximum(lse, block_lse).add_(lead.abs_().neg_().exp_().log1p_()))

    def _strip_rows(self, block: Problem) -> int:
        span = len(block.key) if block.band.before is None else block.band.before + 1
        return max(16, min(512, max(span, 128), _MOST_SCORES // (span * block.query.shape[1:3].numel())))

    def _strips(self, block: Problem) -> Iterator[tuple[slice, slice, Problem]]:
        band, shift = block.band, len(block.key) - len(block.query)
        rows, ends = self._strip_rows(block), itertools.accumulate(band.documents or [len(block.query)], initial=0)
        for first, end in itertools.pairwise(ends):
            for start in range(first, end, rows):
                stop = min(start + rows, end)
                last = stop + shift if band.causal else end + shift
                keys = slice(first if band.before is None else max(first, start + shift - band.before), last)
                before = None if band.before is None else band.before - (stop + shift - last)
                yield slice(start, stop), keys, block.part(slice(start, stop), keys, Band(band.causal, before))

    def _forward(self, strip: Problem) -> tuple[Tensor, Tensor]:
        query, key, value = (_by_group(x, strip.key.shape[2]) for x in (strip.query, strip.key, strip.value))
        scores, _ = _scores(strip, query, key)
        lse = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(lse.clamp(min=torch.finfo(lse.dtype).min)).exp_()
        if strip.pattern.dropout:
            weights *= _dropout_factors(weights, strip.pattern.dropout)
        return _by_token(weights @ value, len(strip.query)), _by_token(lse, len(strip.query))[..., 0]

    def _backward(self, strip: Problem, merged: Merged) -> Grads:
        inputs = strip.query, strip.key, strip.value, merged.grad, merged.lse[..., None], merged.mean_grad()[..., None]
        query, key, value, grad, lse, mean_grad = (_by_group(x, strip.key.shape[2]) for x in inputs)
        scores, slope = _scores(strip, query, key)
        kept = weights = scores.sub_(lse).exp_()
        grad_weights = grad @ value.mT
        if strip.pattern.dropout:
            factors = _dropout_factors(weights, strip.pattern.dropout)
            kept, grad_weights = weights * factors, grad_weights.mul_(factors)
        grad_scores = grad_weights.sub_(mean_grad).mul_(weights).mul_(slope)
        grad_key, grad_value = (_by_token(x, len(strip.key)) for x in (grad_scores.mT @ query, kept.mT @ grad))
        return _by_token(grad_scores @ key, len(strip.query)), grad_key, grad_value


PLAIN_BLOCKS = BlockKernel()
