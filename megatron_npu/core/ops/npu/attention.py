"""`npu_fusion_attention`, which brings its own backward pass."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.attention import Attention, as_batch, as_one_sequence
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float

_MOST_DOCUMENTS = 1024  # per call
_MOST_TOKENS = 2**20
# Values of `sparse_mode`.
_ANY_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END = 1, 2, 3
_ALLOW_HIDDEN_ROWS = 2  # of `inner_precise`


def _takes(query: Tensor, key: Tensor, value: Tensor, dropout: float, is_packed: bool) -> bool:
    if not on_npu(query) or query.numel() == 0 or key.numel() == 0:
        return False
    _, batch, heads, width = query.shape
    limits = {
        **same_float(query, key, value),
        "at most 256 query heads, a multiple of the key heads": heads <= 256 and heads % key.shape[2] == 0,
        "a head size of at most 768": width <= 768,
        "value heads no wider than the query's": value.shape[-1] <= width,
        "at most 2**20 tokens in a sequence": max(len(query), len(key)) * (batch if is_packed else 1) <= _MOST_TOKENS,
        "a dropout below 1": dropout < 1,
    }
    return within_limits("Attention", limits)


@functools.cache
def _causal_pattern(device: torch.device) -> Tensor:
    """The causal modes take this one mask, whatever the length."""
    with torch.inference_mode(False):  # it outlives the call, and a later one may keep it for backward
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)


def _causal(query: Tensor, key: Tensor) -> dict[str, Any]:
    if len(query) == 1:  # the newest token sees all
        return {}
    mode = _CAUSAL_FROM_END if len(query) < len(key) else _CAUSAL_FROM_START
    return {"atten_mask": _causal_pattern(query.device), "sparse_mode": mode}


def _in_batch(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    heads, flat = query.shape[2], (x.flatten(2).contiguous() for x in (query, key, value))
    return torch.ops.npu.npu_fusion_attention(*flat, heads, "SBH", **options)[0].unflatten(2, (heads, -1))


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """The kernel broadcasts a mask over heads, or over heads and batch, and in no other way."""
    mask = mask[(None,) * (4 - mask.dim())]
    leading = mask.shape[:2] if mask.shape[1] == 1 else query.shape[1:3]
    mask = mask.expand(*leading, len(query), len(key)).contiguous()
    masking = {"atten_mask": mask, "sparse_mode": _ANY_MASK, "inner_precise": _ALLOW_HIDDEN_ROWS}
    context = _in_batch(query, key, value, **masking, **options)
    # What a query that sees nothing gets is not documented. torch gives it zeros.
    return context.masked_fill(mask.all(-1, keepdim=True).permute(2, 0, 1, 3), 0)


def _packed(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], **options: Any) -> Tensor:
    calls = [lengths[first : first + _MOST_DOCUMENTS] for first in range(0, len(lengths), _MOST_DOCUMENTS)]
    tokens = [as_one_sequence(x).contiguous() for x in (query, key, value)]
    runs = [tokens] if len(calls) == 1 else zip(*(x.split([sum(call) for call in calls]) for x in tokens), strict=True)
    parts = []
    for call, run in zip(calls, runs, strict=True):
        ends = list(itertools.accumulate(call))
        results = torch.ops.npu.npu_fusion_attention(
            *run, query.shape[2], "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **options
        )
        parts.append(results[0])
    return as_batch(parts[0] if len(parts) == 1 else torch.cat(parts), query.shape[1])


class AscendAttention(Attention):
    """As here, True means hidden to the kernel. `pads_values` is for a CANN that takes no narrow values."""

    name = "npu_fusion_attention"

    def __init__(self, pads_values: bool = False) -> None:
        self.pads_values = pads_values

    def _run(self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if not self.pads_values or (width := value.shape[-1]) == query.shape[-1]:
            return attend(query, key, value, **options)
        return attend(query, key, F.pad(value, (0, query.shape[-1] - width)), **options)[..., :width]

    def within(
        self, lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        if not _takes(query, key, value, dropout, is_packed=True):
            return Attention().within(lengths, query, key, value, causal, scale, dropout)
        masking = {"atten_mask": _causal_pattern(query.device), "sparse_mode": _CAUSAL_FROM_START} if causal else {}
        return self._run(_packed, query, key, value, lengths=lengths, scale=scale, keep_prob=1 - dropout, **masking)

    def over_all(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        if not _takes(query, key, value, dropout, is_packed=False):
            return super().over_all(query, key, value, mask, causal, scale, dropout)
        options = dict[str, Any](scale=scale, keep_prob=1 - dropout)
        if mask is not None:
            return self._run(_masked, query, key, value, mask=mask, **options)
        return self._run(_in_batch, query, key, value, **(_causal(query, key) if causal else {}), **options)
