"""`npu_fusion_attention`: on whole sequences with its own backward pass, and on blocks with its statistics."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.attention import Attention, as_batch, as_one_sequence
from megatron_npu.core.ops.attention_blocks import (
    PLAIN_BLOCKS,
    BlockKernel,
    Grads,
    Merged,
    Problem,
    fully_masked_queries,
)
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float

_MOST_DOCUMENTS = 1024  # per call
_MOST_TOKENS = 2**20
# Values of `sparse_mode`.
_ANY_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND = 1, 2, 3, 4
_ALLOW_HIDDEN_ROWS = 2  # of `inner_precise`
_MASKED_ROWS = 1024  # queries per call, where a mask has to be written out
_COPIES = 8  # of each statistic, along its last axis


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
    """The causal modes take this fixed mask, whatever the sequence length."""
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


def _masking(query: Tensor, key: Tensor, mask: Tensor) -> dict[str, Any]:
    """The kernel broadcasts a mask over heads, or over heads and batch, and in no other way."""
    mask = mask[(None,) * (4 - mask.dim())]
    leading = mask.shape[:2] if mask.shape[1] == 1 else query.shape[1:3]
    mask = mask.expand(*leading, len(query), len(key)).contiguous()
    return {"atten_mask": mask, "sparse_mode": _ANY_MASK, "inner_precise": _ALLOW_HIDDEN_ROWS}


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Tensor:
    masking = _masking(query, key, mask)
    context = _in_batch(query, key, value, **masking, **options)
    # What a query that sees nothing gets is not documented. torch gives it zeros.
    return context.masked_fill(fully_masked_queries(masking["atten_mask"]).unsqueeze(-1), 0)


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


def _statistic(x: Tensor, is_packed: bool = False) -> Tensor:
    """Converts [s, b, heads] to the kernels' layout for softmax statistics."""
    x = x[:, 0] if is_packed else x.permute(1, 2, 0)
    return x.unsqueeze(-1).expand(*x.shape, _COPIES).contiguous()


def _lse(top: Tensor, total: Tensor, is_packed: bool = False) -> Tensor:
    lse = top[..., 0] + total[..., 0].log()
    return lse.unsqueeze(1) if is_packed else lse.permute(2, 0, 1)


def _block_options(block: Problem) -> dict[str, Any]:
    """The options that the forward and the backward kernel share."""
    query, band = block.query, block.band
    options: dict[str, Any] = {"head_num": query.shape[2], "input_layout": "TND" if band.documents else "SBH"}
    if band.documents:  # without `softmax_layout`, the statistics would be stored by head within each document
        totals = list(itertools.accumulate(band.documents))
        options |= {"actual_seq_qlen": totals, "actual_seq_kvlen": totals, "softmax_layout": "TND"}
    if block.mask is not None and (mask := block.full_mask()) is not None:
        return options | _masking(query, block.key, mask)
    if band.before is None:
        return options | (_causal(query, block.key) if band.causal else {})
    reach = {"pre_tockens": band.before, "next_tockens": 0 if band.causal else len(query)}
    return options | reach | {"atten_mask": _causal_pattern(query.device), "sparse_mode": _BAND}


class AscendBlocks(BlockKernel):
    """A block takes one call, unless it has a mask or too many documents. The sinks need no kernel."""

    def __init__(self, pads_values: bool, fuses_merge: bool) -> None:
        self.pads_values, self.fuses_merge = pads_values, fuses_merge

    def _is_fused(self, block: Problem) -> bool:
        limits = {"no cap on scores, and no dropout": not (block.pattern.cap or block.pattern.dropout)}
        return _takes(block.query, block.key, block.value, 0.0, False) and within_limits("Attention in blocks", limits)

    def forward(self, block: Problem) -> tuple[Tensor, Tensor]:
        return super().forward(block) if self._is_fused(block) else PLAIN_BLOCKS.forward(block)

    def backward(self, block: Problem, merged: Merged) -> Grads:
        return super().backward(block, merged) if self._is_fused(block) else PLAIN_BLOCKS.backward(block, merged)

    def merge_(self, context: Tensor, lse: Tensor, block_context: Tensor, block_lse: Tensor) -> None:
        if not (self.fuses_merge and on_npu(context) and context.dtype == torch.float32):
            return super().merge_(context, lse, block_context, block_lse)
        ones = torch.ones_like(top := _statistic(lse))
        latest = block_context.float().flatten(2).contiguous(), _statistic(block_lse), ones
        merged, top, total = torch.ops.npu.npu_ring_attention_update(context.flatten(2), top, ones, *latest)
        context.copy_(merged.view_as(context))
        lse.copy_(_lse(top, total))

    def _strip_rows(self, block: Problem) -> int:
        return len(block.query) if block.mask is None else _MASKED_ROWS

    def _strips(self, block: Problem) -> Iterator[tuple[slice, slice, Problem]]:
        if (documents := block.band.documents) is None:
            yield from super()._strips(block)
            return
        end = 0
        for first in range(0, len(documents), _MOST_DOCUMENTS):
            call = documents[first : first + _MOST_DOCUMENTS]
            tokens = slice(end, end := end + sum(call))
            yield tokens, tokens, block.part(tokens, tokens, dataclasses.replace(block.band, documents=call))

    def _in_kernel_layout(self, block: Problem, x: Tensor) -> Tensor:
        if self.pads_values and (missing := block.query.shape[-1] - x.shape[-1]):
            x = F.pad(x, (0, missing))
        return (x[:, 0] if block.band.documents else x.flatten(2)).contiguous()

    def _forward(self, strip: Problem) -> tuple[Tensor, Tensor]:
        inputs = (self._in_kernel_layout(strip, x) for x in (strip.query, strip.key, strip.value))
        options = _block_options(strip)
        context, top, total, *_ = torch.ops.npu.npu_fusion_attention(*inputs, scale=strip.pattern.scale, **options)
        context = context.view(*strip.query.shape[:3], -1)[..., : strip.value.shape[-1]]
        lse = _lse(top, total, bool(strip.band.documents))
        if strip.mask is None:
            return context, lse
        sees_no_key = fully_masked_queries(options["atten_mask"])
        return context.masked_fill(sees_no_key.unsqueeze(-1), 0), lse.masked_fill(sees_no_key, -torch.inf)

    def _backward(self, strip: Problem, merged: Merged) -> Grads:
        """The kernel's weights are exp(score - max) / sum, so it gets the log-sum-exp as the max, and 1 as the sum."""
        inputs, options, grad = (strip.query, strip.key, strip.value), _block_options(strip), merged.grad
        if strip.mask is not None:
            grad = grad.masked_fill(fully_masked_queries(options["atten_mask"]).unsqueeze(-1), 0)
        top = _statistic(merged.lse, bool(strip.band.documents))
        grads = torch.ops.npu.npu_fusion_attention_grad(
            *(self._in_kernel_layout(strip, x) for x in (*inputs, grad)),
            softmax_max=top,
            softmax_sum=torch.ones_like(top),
            attention_in=self._in_kernel_layout(strip, merged.context),
            scale_value=strip.pattern.scale,
            **options,
        )
        shaped = (grad.view(*x.shape[:3], -1)[..., : x.shape[-1]] for grad, x in zip(grads, inputs, strict=False))
        grad_query, grad_key, grad_value = shaped
        return grad_query, grad_key, grad_value


class AscendAttention(Attention):
    """The kernel's masks hide where True, as ours do. `pads_values` is for a CANN that takes no narrow values."""

    name = "npu_fusion_attention"

    def __init__(self, pads_values: bool = False, fuses_merge: bool = False) -> None:
        fuses_merge = fuses_merge and hasattr(torch.ops.npu, "npu_ring_attention_update")  # 2.7.1 lacks it
        super().__init__(AscendBlocks(pads_values, fuses_merge))
        self.pads_values = pads_values
        self.name += ", npu_ring_attention_update" * fuses_merge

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
