"""The only module that knows whether we run on an NPU, a GPU or a CPU."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_npu.errors import ConfigError

DEVICE_VARIABLE = "MEGATRON_NPU_DEVICE"
_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}  # in order of preference


def _is_available(kind: str) -> bool:
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return False
        try:
            importlib.import_module("torch_npu")
        except ImportError:  # installed, but CANN is not
            return False
    return bool(getattr(torch, kind).is_available())


@functools.cache
def device_type() -> str:
    """`npu`, `cuda` or `cpu`: the one that MEGATRON_NPU_DEVICE names, or else the first that is present."""
    forced = os.environ.get(DEVICE_VARIABLE)
    if not forced:
        return next(kind for kind in _BACKENDS if _is_available(kind))
    if forced not in _BACKENDS:
        raise ConfigError(f"{DEVICE_VARIABLE} is {forced!r}; use one of {', '.join(_BACKENDS)}, or unset it")
    if not _is_available(forced):
        needs = "torch_npu, CANN (source its set_env.sh) and a driver" if forced == "npu" else "a CUDA build of torch"
        raise ConfigError(f"{DEVICE_VARIABLE}={forced}, but no such device is usable: it needs {needs}. Or unset it")
    return forced


def is_accelerator() -> bool:
    return device_type() != "cpu"


def _runtime() -> Any:
    return getattr(torch, device_type())


def distributed_backend() -> str:
    return _BACKENDS[device_type()]


def device_count() -> int:
    return _runtime().device_count()


def current_device() -> torch.device:
    return torch.device(device_type(), _runtime().current_device()) if is_accelerator() else torch.device("cpu")


def set_device(local_rank: int) -> None:
    if not is_accelerator():
        return
    if local_rank >= device_count():
        raise ConfigError(f"local rank {local_rank} has no device of its own; start at most {device_count()} per node")
    _runtime().set_device(local_rank)


def synchronize() -> None:
    _runtime().synchronize()


def to_device(tensor: torch.Tensor, target: torch.device | None = None) -> torch.Tensor:
    """Copy a host tensor without waiting for the work that the device has queued."""
    target = target or current_device()
    if tensor.is_cpu and target.type not in ("cpu", "meta"):
        tensor = tensor.pin_memory()
    return tensor.to(target, non_blocking=target.type != "cpu")


def _cpu_info(name: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def device_name() -> str:
    if is_accelerator():
        return _runtime().get_device_name()
    return f"{_cpu_info('model name') or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


@functools.cache
def _cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint((_cpu_info("flags") or _cpu_info("Features")).split())


def has_fast_matmul(dtype: torch.dtype, kind: str | None = None) -> bool:
    """False for 16-bit floats on a CPU that lacks instructions for them, where fp32 is up to 80 times faster."""
    if (kind or device_type()) != "cpu" or dtype.itemsize > 2:
        return True
    return dtype == torch.bfloat16 and _cpu_has_bf16()


def has_grouped_matmul(tensor: torch.Tensor) -> bool:
    """Whether torch has a grouped matmul for this tensor's device and dtype."""
    if not hasattr(torch.nn.functional, "grouped_mm"):
        return False
    if tensor.is_cuda:
        return tensor.dtype == torch.bfloat16 and torch.cuda.get_device_capability(tensor.device) >= (8, 0)
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def has_widening_matmul(tensor: torch.Tensor) -> bool:
    """Whether `addmm` can take 16-bit inputs here and add their product to fp32."""
    return tensor.is_cuda and tensor.dtype.itemsize == 2 and hasattr(torch.ops.aten.addmm, "dtype_out")


def default_generator(kind: str | None = None) -> torch.Generator:
    """The generator that dropout and `torch.rand` draw from."""
    if (kind or device_type()) == "cpu":
        return torch.default_generator
    _runtime().init()
    return _runtime().default_generators[_runtime().current_device()]


@contextlib.contextmanager
def generator_at(state: torch.Tensor, kind: str | None = None) -> Iterator[torch.Generator]:
    """Draw from `state` for a while, then put the default generator back as it was."""
    generator = default_generator(kind)
    outer = generator.get_state()
    generator.set_state(state)
    try:
        yield generator
    finally:
        generator.set_state(outer)


def seeded_state(seed: int, kind: str | None = None) -> torch.Tensor:
    with generator_at(default_generator(kind).get_state(), kind) as generator:
        return generator.manual_seed(seed).get_state()


def keep_freed_memory() -> None:
    """On a CPU, have glibc reuse large blocks as an accelerator's allocator does, not fault them in afresh."""
    if not is_accelerator() and platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(most_mapped_blocks, 0)


def peak_memory_bytes() -> int:
    """The most that tensors have held on an accelerator; on a CPU, the peak resident size of the process."""
    if is_accelerator():
        return _runtime().max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # unlike ru_maxrss, this does not inherit the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
