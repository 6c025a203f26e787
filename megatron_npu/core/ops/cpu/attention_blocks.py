"""Blocks in torch's flash attention for CPUs. It has no sliding window, so a window runs in strips with small masks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.attention import with_heads
from megatron_npu.core.ops.attention_blocks import (
    PLAIN_BLOCKS,
    BlockKernel,
    Grads,
    Merged,
    Problem,
    fully_masked_queries,
)
from megatron_npu.core.ops.matmul import widen_if_slow

_TAKES_GROUPS = torch.__version__ >= "2.10"


def _needs_no_mask(block: Problem) -> bool:
    """The kernel's causal mask starts at the first key."""
    is_aligned = not block.band.causal or len(block.query) == len(block.key)
    return is_aligned and block.band.before is None and block.mask is None


def _in_kernel_layout(strip: Problem, x: Tensor) -> Tensor:
    """[b, heads, s, d], with queries, keys and values padded to the same width."""
    missing = max(strip.query.shape[-1], strip.value.shape[-1]) - x.shape[-1]
    x = x if _TAKES_GROUPS else with_heads(x, strip.query.shape[2])
    return widen_if_slow(F.pad(x, (0, missing)) if missing else x).contiguous().permute(1, 2, 0, 3)


def _options(strip: Problem, mask: Tensor | None, like: Tensor) -> dict[str, Any]:
    options = {"dropout_p": 0.0, "is_causal": mask is None and strip.band.causal, "scale": strip.pattern.scale}
    if mask is None:
        return options
    return {**options, "attn_mask": like.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)}


class CpuBlocks(BlockKernel):
    def _is_fused(self, block: Problem) -> bool:
        return block.query.is_cpu and block.query.numel() > 0 and not (block.pattern.cap or block.pattern.dropout)

    def forward(self, block: Problem) -> tuple[Tensor, Tensor]:
        return super().forward(block) if self._is_fused(block) else PLAIN_BLOCKS.forward(block)

    def backward(self, block: Problem, merged: Merged) -> Grads:
        return super().backward(block, merged) if self._is_fused(block) else PLAIN_BLOCKS.backward(block, merged)

    def _strip_rows(self, block: Problem) -> int:
        return len(block.query) if _needs_no_mask(block) else super()._strip_rows(block)

    def _forward(self, strip: Problem) -> tuple[Tensor, Tensor]:
        inputs = [_in_kernel_layout(strip, x) for x in (strip.query, strip.key, strip.value)]
        mask = None if _needs_no_mask(strip) else strip.full_mask()
        options = _options(strip, mask, inputs[0])
        context, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
        context, lse = context.permute(2, 0, 1, 3)[..., : strip.value.shape[-1]], lse.permute(2, 0, 1)
        return context, lse if mask is None else lse.masked_fill(fully_masked_queries(mask), -torch.inf)

    def _backward(self, strip: Problem, merged: Merged) -> Grads:
        own = strip.query, strip.key, strip.value
        inputs = [_in_kernel_layout(strip, x) for x in (merged.grad, *own, merged.context)]
        options = _options(strip, None if _needs_no_mask(strip) else strip.full_mask(), inputs[0])
        lse = merged.lse.transpose(0, 1).contiguous().transpose(1, 2)  # stored as the kernel stores its own
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, lse, **options)
        grad_query, grad_key, grad_value = map(_like, grads, own)
        return grad_query, grad_key, grad_value


def _like(grad: Tensor, x: Tensor) -> Tensor:
    grad = grad.permute(2, 0, 1, 3)[..., : x.shape[-1]]
    return grad if grad.shape == x.shape else grad.unflatten(2, (x.shape[2], -1)).sum(3)
