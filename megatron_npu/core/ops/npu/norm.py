"""`npu_rms_norm`, which brings its own backward pass."""

import torch
from torch import Tensor

from megatron_npu.core.ops.npu import on_npu, same_float, within_limits


def takes(x: Tensor, weight: Tensor) -> bool:
    if not on_npu(x) or x.numel() == 0:
        return False
    limits = {
        **same_float(x),
        "a weight of the input's dtype or fp32": weight.dtype in (x.dtype, torch.float32),
        "an input of 2 to 8 axes": 2 <= x.dim() <= 8,
    }
    return within_limits("RMSNorm", limits)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x.contiguous(), weight, epsilon=eps)[0]
