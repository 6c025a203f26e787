"""`npu_rotary_mul`, for both passes. Its own backward op would save the input just to differentiate the tables."""

import functools

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float
from megatron_npu.core.ops.rotary import Rotary, Rotation


def _takes(x: Tensor, cos: Tensor) -> bool:
    if not on_npu(x) or x.numel() == 0 or cos.numel() == 0:
        return False
    is_shaped = x.dim() == 4 and cos.shape[:-1] in ((len(x), 1, 1), (*x.shape[:2], 1))
    limits = {
        **same_float(x),
        "an input [s, b, heads, d] and tables [s, 1 or b, 1, r]": is_shaped,
        "an even rotary width below 896": cos.shape[-1] % 2 == 0 and cos.shape[-1] < 896,
        "fewer than 1000 heads and sequences": max(x.shape[1:3], default=0) < 1000,
    }
    return within_limits("RoPE", limits)


def _rotate(scale: float, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    width, sin = cos.shape[-1], sin if direction > 0 else -sin
    # Tables that differ between sequences make the batch one long sequence.
    cos, sin = cos.reshape(-1, 1, 1, width), sin.reshape(-1, 1, 1, width)
    part = x[..., :width].contiguous()
    rotated = torch.ops.npu.npu_rotary_mul(part.view(len(cos), -1, *part.shape[2:]), cos, sin, rotary_mode="half")
    if scale != 1:  # the kernel is documented for tables in [-1, 1] only
        rotated.mul_(scale)
    rotated = rotated.view(part.shape).detach()  # autograd would bar changing a view in place
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


class AscendRotary(Rotary):
    name = "npu_rotary_mul"

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
        if not _takes(x, cos):
            return super().__call__(x, cos, sin, scale)
        return Rotation.apply(functools.partial(_rotate, scale), x, cos.to(x.dtype), sin.to(x.dtype))
