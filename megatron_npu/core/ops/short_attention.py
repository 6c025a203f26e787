"""Causal attention for short sequences on a CPU, where torch's kernel skips hidden keys only in tiles of 512."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

SHORTEST, LONGEST = 256, 1024
_BLOCK = 64


def _by_group(x: Tensor, groups: int) -> Tensor:
    """[s, b, heads, d] -> [b * groups, s * heads per group, d], so that one product serves a group's heads."""
    return x.unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4).reshape(x.shape[1] * groups, -1, x.shape[3])


def _store(blocks: Tensor, x: Tensor, groups: int) -> None:
    """Write what `_by_group` gave back into x."""
    target = x.unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4)
    target.copy_(blocks.view(target.shape))


def _blocks(query: Tensor, keys: Tensor, groups: int, scale: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each block of positions, its scaled queries and their weights on the keys up to its end."""
    per_group = query.shape[2] // groups
    future = query.new_full((_BLOCK, _BLOCK), -torch.inf).triu_(1).repeat_interleave(per_group, 0)
    for start in range(0, len(query), _BLOCK):
        own = slice(start, min(start + _BLOCK, len(query)))
        queries = _by_group(query[own], groups) * scale
        scores = queries @ keys[:, : own.stop].mT
        scores[:, :, own].add_(future[: queries.shape[1], : own.stop - start])
        yield own, queries, scores.softmax(-1)


class _ShortAttention(torch.autograd.Function):
    """Keeps only its inputs; backward computes each block's weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.groups, ctx.scale = key.shape[2], scale
        keys, values = (_by_group(x, ctx.groups).contiguous() for x in (key, value))
        ctx.save_for_backward(query, keys, values)
        context = query.new_empty(*query.shape[:3], value.shape[3])
        for own, _, weights in _blocks(query, keys, ctx.groups, scale):
            _store(weights @ values[:, : own.stop], context[own], ctx.groups)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, keys, values), groups = ctx.saved_tensors, ctx.groups
        grad_query, grad_keys, grad_values = (
            query.new_empty(query.shape),
            torch.zeros_like(keys),
            torch.zeros_like(values),
        )
        for own, queries, weights in _blocks(query, keys, groups, ctx.scale):
            seen, grad_context = slice(own.stop), _by_group(grad[own], groups).contiguous()
            grad_values[:, seen].add_(weights.mT @ grad_context)
            grad_scores = torch._softmax_backward_data(grad_context @ values[:, seen].mT, weights, -1, weights.dtype)
            grad_keys[:, seen].add_(grad_scores.mT @ queries)
            _store((grad_scores @ keys[:, seen]).mul_(ctx.scale), grad_query[own], groups)
        grad_key, grad_value = (x.unflatten(0, (-1, groups)).permute(2, 0, 1, 3) for x in (grad_keys, grad_values))
        return grad_query, grad_key, grad_value, None


def short_causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """On [s, b, heads, d] in fp32. Key and value may have fewer heads."""
    return _ShortAttention.apply(query, key, value, scale)
