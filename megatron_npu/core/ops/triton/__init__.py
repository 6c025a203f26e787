"""Kernels in Triton, for CUDA. Triton is optional: only the modules beside this one import it.

Under TRITON_INTERPRET=1 they run on a CPU, slowly, which is how they are tested. No kernel uses an atomic add, so
each gives the same bits every time. Offsets that grow with the tokens or the parameters are 64-bit.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from megatron_npu.core import device
from megatron_npu.core.ops.fallback import within_limits

_OLDEST = Version("3.3")  # what torch 2.7 brings
observers: list[Callable[[str], None]] = []  # callbacks that get the name of each launched kernel


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def dtypes() -> tuple[torch.dtype, ...]:
    """The interpreter computes with NumPy, which has no bf16."""
    return torch.float32, torch.float16, *([] if is_interpreted() else [torch.bfloat16])


@functools.cache
def _why_not_compiled() -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        return "the kernels need an NVIDIA card from the A100 on"
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its launcher with the machine's C compiler, and fails in many ways
        return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
    return None


def why_unusable() -> str | None:
    """Why the kernels cannot run on this process's device, or None if they can."""
    if not (device.device_type() == "cuda" or (device.device_type() == "cpu" and is_interpreted())):
        return "Triton's kernels need a GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if Version(found := importlib.import_module("triton").__version__) < _OLDEST:
        return f"Triton {found} is older than {_OLDEST}"
    return None if is_interpreted() else _why_not_compiled()


def unused_notice() -> str | None:
    """A start-up notice if this is a GPU on which the kernels cannot run."""
    why = why_unusable() if device.device_type() == "cuda" else None
    return why and f"{why}, so torch's slower ops run in place of the fused kernels"


def is_here(tensor: Tensor) -> bool:
    """Whether the tensor is on the current card, and is not of a subclass, which may have no memory to read."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return tensor.device.index == torch.cuda.current_device() if tensor.is_cuda else tensor.is_cpu and is_interpreted()


def takes(op: str, *floats: Tensor, **limits: bool) -> bool:
    """Whether a kernel runs on these tensors. The name of a limit says what the kernel needs."""
    if not all(is_here(tensor) and tensor.numel() > 0 for tensor in floats):
        return False
    needs = {name.replace("_", " "): holds for name, holds in limits.items()}
    return within_limits(op, {"fp32, fp16 or, on a GPU, bf16": all(x.dtype in dtypes() for x in floats), **needs})


def power_of_two(size: int, most: int = 2**20, least: int = 1) -> int:
    """The smallest power of two that is at least `size`, clamped to [least, most]."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if not observers:
        kernel[grid](*args, **options)
        return
    for observe in observers:
        observe(kernel.__name__.lstrip("_"))
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter's own copies are no launches
        kernel[grid](*args, **options)
