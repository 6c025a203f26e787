"""Causal attention for short sequences on a CPU. Each block of queries attends only to the keys up to its end.

torch's kernel skips masked keys only in tiles of 512, so on short sequences it computes far more than the causal half.
"""

from collections.abc import Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.attention import Attention
from megatron_npu.core.ops.cpu.attention_blocks import CpuBlocks
from megatron_npu.core.ops.matmul import without_autocast
from megatron_npu.core.ops.numerics import at_least_fp32

_BLOCK, _SHORTEST, _LONGEST = 64, 257, 1024


def _by_group(x: Tensor, groups: int) -> Tensor:
    return rearrange(x, "s b (groups heads) d -> b groups s heads d", groups=groups)


def _folded(x: Tensor, groups: int) -> Tensor:
    """[b * groups, s * heads of a group, d]: the heads that share keys are more rows of one product."""
    return _by_group(x, groups).contiguous().flatten(2, 3).flatten(0, 1)


def _store_(whole: Tensor, tokens: slice, folded: Tensor, groups: int) -> None:
    place = _by_group(whole[tokens], groups)
    place.copy_(folded.view(place.shape))


def _blocks(queries: Tensor, keys: Tensor, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's tokens, its rows in `queries`, and its attention weights."""
    length, heads = keys.shape[1], queries.shape[1] // keys.shape[1]
    future = keys.new_full((_BLOCK, _BLOCK), -torch.inf).triu_(1).repeat_interleave(heads, 0)
    for start in range(0, length, _BLOCK):
        end = min(start + _BLOCK, length)
        rows = slice(start * heads, end * heads)
        scores = keys.new_empty(len(keys), (end - start) * heads, end)
        scores.baddbmm_(queries[:, rows], keys[:, :end].mT, beta=0, alpha=scale)
        scores[:, :, start:] += future[: (end - start) * heads, : end - start]
        yield slice(start, end), rows, torch.softmax(scores, -1, out=scores)


class _CausalInBlocks(torch.autograd.Function):
    """On [s, b, heads, d]. Keeps only its inputs; the weights are computed again."""

    @staticmethod
    @without_autocast
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups = key.shape[2]
        queries, keys, values = (_folded(x, groups) for x in (query, key, value))
        ctx.save_for_backward(queries, keys, values)
        ctx.scale, ctx.shapes = scale, (query.shape, key.shape, value.shape)
        context = query.new_empty(*query.shape[:3], value.shape[3])
        for tokens, _, weights in _blocks(queries, keys, scale):
            _store_(context, tokens, weights @ values[:, : tokens.stop], groups)
        return context

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys, values), groups = ctx.saved_tensors, ctx.shapes[1][2]
        grads, grad_keys, grad_values = _folded(grad, groups), torch.zeros_like(keys), torch.zeros_like(values)
        grad_query, grad_key, grad_value = (keys.new_empty(shape) for shape in ctx.shapes)
        for tokens, rows, weights in _blocks(queries, keys, ctx.scale):
            seen = slice(tokens.stop)
            grad_values[:, seen].add_(weights.mT @ grads[:, rows])
            grad_scores = torch.empty_like(weights).baddbmm_(
                grads[:, rows], values[:, seen].mT, beta=0, alpha=ctx.scale
            )
            torch.ops.aten._softmax_backward_data.out(grad_scores, weights, -1, weights.dtype, grad_input=grad_scores)
            _store_(grad_query, tokens, grad_scores @ keys[:, seen], groups)
            grad_keys[:, seen].add_(grad_scores.mT @ queries[:, rows])
        _store_(grad_key, slice(None), grad_keys, groups)
        _store_(grad_value, slice(None), grad_values, groups)
        return grad_query, grad_key, grad_value, None


class CpuAttention(Attention):
    name = f"torch's SDPA, or blocks for {_SHORTEST} to {_LONGEST} tokens"

    def __init__(self) -> None:
        super().__init__(CpuBlocks())

    def over_all(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        if causal and dropout == 0 and query.is_cpu and _SHORTEST <= len(query) == len(key) <= _LONGEST:
            return _CausalInBlocks.apply(*map(at_least_fp32, (query, key, value)), scale).to(query.dtype)
        return super().over_all(query, key, value, mask, causal, scale, dropout)
