"""`npu_rotary_mul`, for both passes: its own backward op would keep the input, only to differentiate the tables."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.npu import on_npu, same_float, within_limits


def takes(x: Tensor, cos: Tensor) -> bool:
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


def _turn(x: Tensor, cos: Tensor, sin: Tensor, scale: float) -> Tensor:
    width = cos.shape[-1]
    # Tables that differ between sequences make the batch one long sequence.
    cos, sin = cos.reshape(-1, 1, 1, width), sin.reshape(-1, 1, 1, width)
    part = x[..., :width].contiguous()
    turned = torch.ops.npu.npu_rotary_mul(part.view(len(cos), -1, *part.shape[2:]), cos, sin, rotary_mode="half")
    if scale != 1:  # the kernel is documented for tables in [-1, 1] only
        turned.mul_(scale)
    turned = turned.view(part.shape).detach()  # autograd would bar changing a view in place
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.scale = scale
        return _turn(x, cos, sin, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return Rotary.apply(grad, cos, -sin, ctx.scale), None, None, None
