"""A soft cap c turns each logit z into c tanh(z / c)."""

import torch
from torch import Tensor

from megatron_npu.core.ops.numerics import at_least_fp32


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits


def cap_(logits: Tensor, cap: float, block_elements: int) -> Tensor:
    """Cap [n, width] in place, without autograd, and return the derivative at each. Blocks are widened to fp32."""
    slopes, step = torch.empty_like(logits), max(block_elements // max(logits.shape[1], 1), 1)
    for block, slope in zip(logits.split(step), slopes.split(step), strict=True):
        unit = at_least_fp32(block).div_(cap).tanh_()
        slope.copy_(unit.square().neg_().add_(1))
        block.copy_(unit.mul_(cap))
    return slopes
