"""Scaled dot-product attention that keeps no sequence x sequence tensor for backward."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_npu.core.ops.attention_blocks import PLAIN_BLOCKS, BlockKernel
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.ops.blockwise_attention import attend_in_blocks
from megatron_npu.core.ops.matmul import widen_if_slow


def with_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def with_future(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """`mask` combined with the causal mask. The last query is aligned with the last key."""
    if len(query) <= 1:
        return mask
    future = query.new_ones(len(query), len(key), dtype=torch.bool).triu_(len(key) - len(query) + 1)
    return future if mask is None else mask | future


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    # On CUDA, torch's fused kernel for grouped heads takes none of these. On a CPU, torch before 2.10 has none.
    is_unusual = mask is not None or q.dtype == torch.float32 or q.shape[-1] != v.shape[-1]
    if (q.is_cuda and is_unusual) or (q.is_cpu and torch.__version__ < "2.10"):
        k, v = (with_heads(x, q.shape[2]) for x in (k, v))
    query, key, value = (widen_if_slow(tensor).permute(1, 2, 0, 3) for tensor in (q, k, v))
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[2] != k.shape[2]}
    visible = None if mask is None else ~mask
    context = F.scaled_dot_product_attention(query, key, value, visible, is_causal=causal, **options)
    return context.permute(2, 0, 1, 3).to(q.dtype)


def as_one_sequence(x: Tensor) -> Tensor:
    """[s, b, heads, d] with the batch's sequences laid end to end: [b * s, heads, d]."""
    return rearrange(x, "s b ... -> (b s) ...")


def as_batch(x: Tensor, batch: int) -> Tensor:
    return rearrange(x, "(b s) ... -> s b ...", b=batch)


def _needs_blocks(pattern: Pattern, keys: int) -> bool:
    if pattern.sinks is not None or pattern.cap is not None:
        return True
    return pattern.window is not None and (pattern.has_square_mask or pattern.window < max(pattern.documents or [keys]))


class Attention:
    """Attention on [s, b, heads, d]. Key and value may have fewer heads. The keywords are the fields of a `Pattern`.

    Windows, sinks, a cap and the log-sum-exp go through `blocks`. A subclass overrides `blocks`, `within` or
    `over_all`.
    """

    name = "torch's SDPA"
    blocks = PLAIN_BLOCKS  # for a subclass whose `__init__` does not call this one

    def __init__(self, blocks: BlockKernel = PLAIN_BLOCKS) -> None:
        self.blocks = blocks

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **pattern: Any) -> Tensor:
        return self.attend(query, key, value, Pattern(**pattern))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
        if _needs_blocks(pattern, len(key)):
            return self.with_lse(query, key, value, pattern)[0]
        pattern.check(query.shape[:2].numel(), query.shape[2])
        mask, causal, scale, dropout = pattern.mask, pattern.causal, pattern.scale, pattern.dropout
        if pattern.documents is not None:
            return self.within(list(filter(None, pattern.documents)), query, key, value, causal, scale, dropout)
        if mask is not None:
            causal, mask = False, with_future(mask, query, key) if causal and mask.shape[-2] == 1 else mask
        return self.over_all(query, key, value, mask, causal, scale, dropout)

    def with_lse(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
        """The context, and each query's log-sum-exp over its scores and its sink, [s, b, heads]. Both have autograd."""
        pattern.check(query.shape[:2].numel(), query.shape[2])
        if pattern.documents is None:
            return attend_in_blocks(self.blocks, query, key, value, pattern)
        if len(key) != len(query):
            raise ValueError("packed documents need as many keys as queries; use no KV cache with them")
        q, k, v = (as_one_sequence(x).unsqueeze(1) for x in (query, key, value))
        context, lse = attend_in_blocks(self.blocks, q, k, v, dataclasses.replace(pattern, mask=None))
        return as_batch(context.squeeze(1), query.shape[1]), as_batch(lse.squeeze(1), query.shape[1])

    def within(
        self, lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        """Attention within packed documents, none of which is empty."""
        runs = (as_one_sequence(x).unsqueeze(1).split(lengths) for x in (query, key, value))
        parts = [self.over_all(q, k, v, None, causal, scale, dropout) for q, k, v in zip(*runs, strict=True)]
        return as_batch(torch.cat(parts).squeeze(1), query.shape[1])

    def over_all(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        """Attention over whole sequences, which is masked, causal or neither."""
        if causal and len(query) < len(key):
            causal, mask = False, with_future(None, query, key)
        # torch would save a float copy of a mask, or the scores where it has no fused kernel. Recompute instead.
        keeps_a_square = mask is not None or (query.is_cpu and (dropout > 0 or query.shape[-1] != value.shape[-1]))
        if keeps_a_square and any(tensor.requires_grad for tensor in (query, key, value)):
            return checkpoint(_attend, query, key, value, mask, causal, scale, dropout, use_reentrant=False)
        return _attend(query, key, value, mask, causal, scale, dropout)
