"""Scaled dot-product attention that keeps no sequence x sequence tensor for backward."""

import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_npu.core.ops.matmul import widen_if_slow


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    query, key, value = (widen_if_slow(tensor).permute(1, 2, 0, 3) for tensor in (q, k, v))
    context = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if mask is None else ~mask,
        dropout_p=dropout,
        is_causal=causal and mask is None,
        scale=scale,
        enable_gqa=q.shape[2] != k.shape[2],
    )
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
) -> Tensor:
    """Attend on [s, b, heads, d]; key and value may have fewer heads.

    A `mask` [b, 1, s, s] hides where it is True, and replaces the causal one.
    """
    # torch keeps a float copy of a mask, and the scores when it has no fused kernel. Attend again rather than that.
    keeps_a_square = mask is not None or (query.is_cpu and (dropout > 0 or query.shape[-1] != value.shape[-1]))
    if keeps_a_square and any(tensor.requires_grad for tensor in (query, key, value)):
        return checkpoint(_attend, query, key, value, mask, causal, scale, dropout, use_reentrant=False)
    return _attend(query, key, value, mask, causal, scale, dropout)
