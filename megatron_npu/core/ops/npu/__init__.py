"""The calls into Ascend's kernels. Outside a kernel's limits, each class runs the portable op that it derives from.

Kernels are called as `torch.ops.npu.<name>`: `torch_npu.onnx` rebinds some `torch_npu.<name>` to forward-only ones.
"""

import contextlib
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.fallback import FallbackWarning as FallbackWarning
from megatron_npu.core.ops.fallback import fallbacks as fallbacks

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

_kernel_devices = ["npu"]


def is_present() -> bool:
    """Whether this process's device has the NPU kernels."""
    return device.device_type() in _kernel_devices


def on_npu(tensor: Tensor) -> bool:
    """Whether this tensor goes to the NPU kernels."""
    return tensor.device.type in _kernel_devices


def is_950() -> bool:
    """Whether this is an Ascend 950, the generation that has FP8."""
    return bool(re.search("Ascend(950|910_95)", device.device_name()))


@contextlib.contextmanager
def cpu_as_npu() -> Iterator[None]:
    """Count the CPU as an NPU, in all threads. For tests that have put CPU kernels under `torch.ops.npu`."""
    _kernel_devices.append("cpu")
    try:
        yield
    finally:
        _kernel_devices.remove("cpu")


def same_float(*tensors: Tensor) -> dict[str, bool]:
    """The limit that most kernels share."""
    dtype = tensors[0].dtype
    return {"fp16, bf16 or fp32, the same for all inputs": dtype in FLOATS and all(x.dtype == dtype for x in tensors)}
