"""Packed documents, windows and blocks of a ring in torch's own flash attention. It needs no Triton."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.attention import Attention, as_batch, as_one_sequence
from megatron_npu.core.ops.attention_blocks import BlockKernel, Grads, Merged, Problem
from megatron_npu.core.ops.fallback import within_limits


@functools.lru_cache(maxsize=64)  # all layers of a micro-batch share it
def _starts(lengths: tuple[int, ...], place: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may keep it for backward
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        return device.to_device(starts, place)


def variable_length_attention(
    lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
) -> Tensor:
    """The kernel takes grouped heads, and has autograd. It takes only values as wide as the queries."""
    starts, longest, width = _starts(tuple(lengths), query.device), max(lengths), value.shape[-1]
    value = value if width == query.shape[-1] else F.pad(value, (0, query.shape[-1] - width))
    inputs = (as_one_sequence(x).contiguous() for x in (query, key, value))
    results = torch.ops.aten._flash_attention_forward(
        *inputs, starts, starts, longest, longest, dropout, causal, False, scale=scale
    )
    return as_batch(results[0][..., :width], query.shape[1])


def _takes(op: str, query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float) -> bool:
    if not query.is_cuda or query.dtype.itemsize != 2 or query.numel() == 0:
        return False
    q, k = (x.permute(1, 2, 0, 3) for x in (query, key))
    problem = torch.backends.cuda.SDPAParams(q, k, k, None, dropout, causal, True)
    is_supported = torch.backends.cuda.can_use_flash_attention(problem)
    limits = {
        "a card and a head size that torch's flash attention takes": is_supported,
        "a head size that is a multiple of 8": query.shape[-1] % 8 == 0,
        "values of the queries' dtype, and no wider": value.dtype == query.dtype and value.shape[-1] <= query.shape[-1],
    }
    return within_limits(op, limits)


def _in_kernel_layout(block: Problem, x: Tensor) -> Tensor:
    """[b, s, heads, d], or [s, heads, d] with documents; as wide as the queries."""
    x = x if x.shape[-1] == block.query.shape[-1] else F.pad(x, (0, block.query.shape[-1] - x.shape[-1]))
    return (x[:, 0] if block.band.documents else x.transpose(0, 1)).contiguous()


def _by_token(block: Problem, x: Tensor) -> Tensor:
    return x.unsqueeze(1) if block.band.documents else x.transpose(0, 1)


def _arguments(block: Problem) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that forward and backward share. Like a `Band`, the kernel aligns the last query and key."""
    band, options = block.band, dict[str, Any](scale=block.pattern.scale)
    if band.before is not None:
        options |= {"window_size_left": band.before, "window_size_right": 0 if band.causal else len(block.query) - 1}
    if band.documents is None:
        return (None, None, len(block.query), len(block.key), 0.0, band.causal), options
    starts, longest = _starts(band.documents, block.query.device), max(band.documents)
    return (starts, starts, longest, longest, 0.0, band.causal), options


def flash_block(block: Problem) -> tuple[Tensor, Tensor]:
    inputs, (sizes, options) = (
        (_in_kernel_layout(block, x) for x in (block.query, block.key, block.value)),
        _arguments(block),
    )
    context, lse, *_ = torch.ops.aten._flash_attention_forward(*inputs, *sizes, False, **options)
    lse = lse[None] if block.band.documents else lse  # [b, heads, s]
    return _by_token(block, context)[..., : block.value.shape[-1]], lse.permute(2, 0, 1)


def flash_block_grads(block: Problem, merged: Merged) -> Grads:
    inputs = (_in_kernel_layout(block, x) for x in (merged.grad, block.query, block.key, block.value, merged.context))
    lse, (sizes, options) = merged.lse.permute(1, 2, 0).contiguous(), _arguments(block)
    random_state = torch.empty(2, dtype=torch.uint64, device=lse.device)  # read only under dropout
    grads = torch.ops.aten._flash_attention_backward(
        *inputs, lse[0] if block.band.documents else lse, *sizes, random_state, random_state[0], **options
    )
    grad_query, grad_key, grad_value = (_by_token(block, grad) for grad in grads)
    return grad_query, grad_key, grad_value[..., : block.value.shape[-1]]


class CudaBlocks(BlockKernel):
    def _is_fused(self, block: Problem) -> bool:
        op, pattern = "Attention in blocks", block.pattern
        limits = {"no cap, dropout or mask": not (pattern.cap or pattern.dropout) and block.mask is None}
        return _takes(op, block.query, block.key, block.value, False, 0.0) and within_limits(op, limits)

    def forward(self, block: Problem) -> tuple[Tensor, Tensor]:
        return flash_block(block) if self._is_fused(block) else super().forward(block)

    def backward(self, block: Problem, merged: Merged) -> Grads:
        return flash_block_grads(block, merged) if self._is_fused(block) else super().backward(block, merged)


class CudaAttention(Attention):
    name = "torch's SDPA, or its variable-length flash attention"

    def __init__(self) -> None:
        super().__init__(CudaBlocks())

    def within(
        self, lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        is_fused = _takes("Attention on packed documents", query, key, value, causal, dropout)
        attend = variable_length_attention if is_fused else super().within
        return attend(lengths, query, key, value, causal, scale, dropout)
