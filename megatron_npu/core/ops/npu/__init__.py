"""The calls into Ascend's kernels. Each module states what its kernel takes; the op of the same name chooses.

Kernels are called as `torch.ops.npu.<name>`: `torch_npu.onnx` rebinds some `torch_npu.<name>` to forward-only ones.
"""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

_kernel_devices = ["npu"]
_fallbacks: collections.Counter[tuple[str, str]] = collections.Counter()


class FallbackWarning(UserWarning):
    """An op was asked to use Ascend's kernel, which does not take its input."""


def on_npu(tensor: Tensor) -> bool:
    """Whether this tensor goes to the NPU kernels."""
    return tensor.device.type in _kernel_devices


@contextlib.contextmanager
def cpu_as_npu() -> Iterator[None]:
    """Count CPU tensors as NPU ones, in all threads. For tests that have put CPU kernels under `torch.ops.npu`."""
    _kernel_devices.append("cpu")
    try:
        yield
    finally:
        _kernel_devices.remove("cpu")


def within_limits(op: str, limits: Mapping[str, bool]) -> bool:
    """Whether each of a kernel's limits holds. If one does not, that counts as a fallback, and is told once."""
    broken = next((limit for limit, holds in limits.items() if not holds), None)
    if broken is None:
        return True
    _fallbacks[op, broken] += 1
    if _fallbacks[op, broken] == 1:
        message = f"{op} runs its portable version, which is slower: Ascend's kernel needs {broken}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return False


def fallbacks() -> collections.Counter[tuple[str, str]]:
    """How often this process has passed a kernel by, for each op and limit."""
    return _fallbacks.copy()


def same_float(*tensors: Tensor) -> dict[str, bool]:
    """The limit that most kernels share."""
    dtype = tensors[0].dtype
    return {"fp16, bf16 or fp32, the same for all inputs": dtype in FLOATS and all(x.dtype == dtype for x in tensors)}
