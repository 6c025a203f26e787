"""Scaled dot-product attention that keeps no sequence x sequence tensor for backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_npu.core.ops import cpu_attention
from megatron_npu.core.ops.matmul import widen_if_slow
from megatron_npu.core.ops.norm import at_least_fp32
from megatron_npu.core.ops.npu import attention as ascend


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def _with_future(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """Also hide the keys after each query; the last query stands at the last key."""
    if len(query) <= 1:
        return mask
    future = query.new_ones(len(query), len(key), dtype=torch.bool).triu_(len(key) - len(query) + 1)
    return future if mask is None else mask | future


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    # Of torch's fused CUDA kernels, the one that takes grouped heads takes none of these. Older CPU ones take none.
    is_unusual = mask is not None or q.dtype == torch.float32 or q.shape[-1] != v.shape[-1]
    if (q.is_cuda and is_unusual) or (q.is_cpu and torch.__version__ < "2.10"):
        k, v = (_with_heads(x, q.shape[2]) for x in (k, v))
    query, key, value = (widen_if_slow(tensor).permute(1, 2, 0, 3) for tensor in (q, k, v))
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[2] != k.shape[2]}
    causal = causal and mask is None
    visible = None if mask is None else ~mask
    context = F.scaled_dot_product_attention(query, key, value, visible, is_causal=causal, **options)
    return context.permute(2, 0, 1, 3).to(q.dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    documents: Sequence[int] | None = None,
    npu_kernel: bool = False,
    pad_values: bool = False,
) -> Tensor:
    """Attend on [s, b, heads, d]; key and value may have fewer heads.

    A `mask` [b, 1, s, s] hides where it is True, and replaces the causal one; [b, 1, 1, s] hides keys beside it.
    `documents` are the lengths of runs that attend only to themselves, over the batch's sequences laid end to end.
    Causal queries that are fewer than the keys stand at their end.
    `pad_values` gives the NPU's kernel values as wide as the queries, for a CANN that takes no others.
    """
    if npu_kernel and ascend.takes(query, key, value, dropout, documents is not None):
        if causal and documents is None and mask is not None and mask.shape[-2] == 1:
            mask = _with_future(mask, query, key)
        options: dict[str, Any] = {"scale": scale, "causal": causal, "dropout": dropout, "documents": documents}
        return ascend.attention(query, key, value, mask=mask, pad_values=pad_values, **options)
    if documents is not None:
        runs = (x.transpose(0, 1).flatten(0, 1).unsqueeze(1).split(list(documents)) for x in (query, key, value))
        parts = [attention(*run, scale=scale, causal=causal, dropout=dropout) for run in zip(*runs, strict=True)]
        return torch.cat(parts).squeeze(1).unflatten(0, (query.shape[1], -1)).transpose(0, 1)
    if causal and (len(query) < len(key) if mask is None else mask.shape[-2] == 1):
        causal, mask = False, _with_future(mask, query, key)
    if causal and mask is None and dropout == 0 and cpu_attention.takes(query, key):
        return cpu_attention.CausalInBlocks.apply(*map(at_least_fp32, (query, key, value)), scale).to(query.dtype)
    # torch keeps a float copy of a mask, and the scores when it has no fused kernel. Attend again rather than that.
    keeps_a_square = mask is not None or (query.is_cpu and (dropout > 0 or query.shape[-1] != value.shape[-1]))
    if keeps_a_square and any(tensor.requires_grad for tensor in (query, key, value)):
        return checkpoint(_attend, query, key, value, mask, causal, scale, dropout, use_reentrant=False)
    return _attend(query, key, value, mask, causal, scale, dropout)
