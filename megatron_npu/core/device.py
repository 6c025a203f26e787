"""The only module that knows whether we run on an NPU, a GPU or a CPU."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_npu.errors import ConfigError
from megatron_npu.installation import explain_npu_failure

DEVICE_VARIABLE = "MEGATRON_NPU_DEVICE"
COPIED_FROM_DEVICE = "is_copied_from_device"  # marks a host tensor whose reading counts as a host sync
_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}  # in order of preference
# Dense 16-bit TFLOP/s by the card's name; the first match counts. A 910C is two devices, each named Ascend910_93xx.
_PEAK_TFLOPS = {
    r"910B[12]|910_93[89]": 376.0,
    r"910B3": 313.0,
    r"910B4|910_93[67]": 280.0,
    r"\bA[18]00\b": 312.0,
    r"\bH[18]00 PCIe": 756.0,
    r"\bH[128]00 NVL": 835.0,
    r"\bG?H[128]00\b": 989.0,
    r"\bH20\b": 148.0,
    r"\bB200\b": 2250.0,
}
# The names in torch_npu 2.7's pickle of an NPU tensor: the function that rebuilds it, and its memory format's enum.
PICKLED_NPU_TENSOR = "torch_npu.utils.storage._rebuild_npu_tensor"
PICKLED_NPU_FORMAT = "torch_npu.npu._format.Format"
_NPU_PROFILE_LEVELS = {"level_none": "Level_none", "level0": "Level0", "level1": "Level1", "level2": "Level2"}


@functools.cache
def _why_no_npu() -> str | None:
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed. Install CANN, its driver and the torch_npu that matches your torch"
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # which kind depends on its version, and on what part of CANN is missing
        return explain_npu_failure(error)
    if not torch.get_device_module("npu").is_available():
        return "torch_npu finds no NPU. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
    return None


def _is_available(kind: str) -> bool:
    return _why_no_npu() is None if kind == "npu" else bool(getattr(torch, kind).is_available())


@functools.cache
def device_type() -> str:
    """`npu`, `cuda` or `cpu`: the one that MEGATRON_NPU_DEVICE names, or else the first that is present."""
    forced = os.environ.get(DEVICE_VARIABLE)
    if not forced:
        return next(kind for kind in _BACKENDS if _is_available(kind))
    if forced not in _BACKENDS:
        raise ConfigError(f"{DEVICE_VARIABLE} is {forced!r}; use one of {', '.join(_BACKENDS)}, or unset it")
    if not _is_available(forced):
        why = _why_no_npu() if forced == "npu" else "it needs a GPU, its driver and a CUDA build of torch"
        raise ConfigError(f"{DEVICE_VARIABLE}={forced}, but no such device is usable: {why}. Or unset the variable")
    return forced


def unused_npu_notice() -> str | None:
    """Why the NPU is unused, if torch_npu is installed and the user did not ask for another device."""
    if os.environ.get(DEVICE_VARIABLE) or device_type() == "npu" or importlib.util.find_spec("torch_npu") is None:
        return None
    return f"running on {device_type()}: {_why_no_npu()}"


def is_accelerator() -> bool:
    return device_type() != "cpu"


def _runtime() -> Any:
    return getattr(torch, device_type())


def distributed_backend() -> str:
    """The backend of the present device, whatever a script asks for: `nccl` means HCCL on an NPU."""
    return _BACKENDS[device_type()]


def hccl_options(megabytes: int | None) -> Any:
    """The `pg_options` of a group with an HCCL buffer of that size, or None for HCCL's default."""
    if megabytes is None:
        return None
    options = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": megabytes}
    return options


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


def as_on_this_thread() -> contextlib.AbstractContextManager[None]:
    """A context manager that makes this thread's device and stream current on the thread that enters it."""
    index, stream = current_device().index or 0, _runtime().current_stream()

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        set_device(index)
        with _runtime().stream(stream):
            yield

    return context() if is_accelerator() else contextlib.nullcontext()


def synchronize() -> None:
    _runtime().synchronize()


def record_event() -> Any:
    """An event whose `query()` turns true once the device has finished the work now queued on the current stream."""
    event = _runtime().Event()
    event.record()
    return event


class _EventClock:
    """Times with events on the training stream, so a mark has the time at which the device reaches it."""

    def __init__(self) -> None:
        self._stream, self._spare = _runtime().current_stream(), list[Any]()

    def mark(self) -> Any:
        event = self._spare.pop() if self._spare else _runtime().Event(enable_timing=True)
        event.record(self._stream)
        return event

    def has_passed(self, mark: Any) -> bool:
        return mark.query()

    def take_span(self, start: Any, end: Any) -> tuple[float, float]:
        """The seconds between two marks that have passed, and the seconds spent waiting for a core (0 here).

        The event `start` is reused afterwards.
        """
        self._spare.append(start)
        return start.elapsed_time(end) / 1000, 0.0

    def close(self) -> None:
        self._spare.clear()


class _HostClock:
    """Times on the host. On Linux it also measures how long this thread was runnable but waited for a core."""

    def __init__(self) -> None:
        self._statistics: int | None = None
        with contextlib.suppress(OSError):
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def mark(self) -> tuple[float, float]:
        now = time.perf_counter()  # first, since a thread most often loses its core as a system call returns
        return now, 0.0 if self._statistics is None else int(os.pread(self._statistics, 64, 0).split()[1]) / 1e9

    def has_passed(self, mark: Any) -> bool:
        return True

    def take_span(self, start: Any, end: Any) -> tuple[float, float]:
        seconds = end[0] - start[0]
        return seconds, min(end[1] - start[1], seconds)

    def close(self) -> None:
        if self._statistics is not None:
            os.close(self._statistics)
            self._statistics = None


def new_clock() -> _EventClock | _HostClock:
    """A clock for the work of this thread and its current stream. None of its methods waits for the device."""
    return _EventClock() if is_accelerator() else _HostClock()


def to_device(tensor: torch.Tensor, target: torch.device | None = None) -> torch.Tensor:
    """Copy a host tensor without waiting for the work that the device has queued."""
    target = target or current_device()
    if tensor.is_cpu and target.type not in ("cpu", "meta"):
        tensor = tensor.pin_memory()
    return tensor.to(target, non_blocking=target.type != "cpu")


class HostCopy:
    """An asynchronous copy of a tensor to the host. `wait` waits only for the work queued before the copy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy, self._event = tensor, None
        if tensor.device.type not in ("cpu", "meta"):
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            setattr(self._copy.copy_(tensor, non_blocking=True), COPIED_FROM_DEVICE, True)
            self._event = record_event()

    def poll(self) -> Any:
        """The values if they have arrived, or else None."""
        with torch._C.DisableTorchFunction():  # polling is not a host sync, so hide it from `counted`
            return self._copy.tolist() if self._event is None or self._event.query() else None

    def wait(self) -> Any:
        """The values, as `tolist` gives them."""
        if self._event is not None:
            self._event.synchronize()
        return self._copy.tolist()


def host_buffer(like: torch.Tensor) -> torch.Tensor:
    """An empty host tensor shaped as `like`. It is pinned if `like` is on an accelerator."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not like.is_cpu)


@functools.cache
def _side_stream(place: torch.device, is_to_host: bool) -> Any:
    """One stream for each direction, because paired passes copy both ways at once."""
    return _runtime().Stream()


class SideCopy:
    """A copy to or from a `host_buffer` on a side stream. It starts after the work now on the current stream.

    The allocator tracks only the current stream. To stop it from reusing the memory too early, this object holds both
    tensors, and makes the current stream wait before it releases them. On a CPU the copy is synchronous.
    """

    _event = None

    def __init__(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu and source.is_cpu:
            target.copy_(source)
            return
        self._tensors, self._stream = (target, source), _runtime().current_stream()
        side = _side_stream(current_device(), target.is_cpu)
        side.wait_stream(self._stream)
        with _runtime().stream(side):
            target.copy_(source, non_blocking=True)
        self._event = side.record_event()

    def wait(self) -> None:
        """Makes the stream that started the copy wait for it. The host does not wait."""
        if self._event is not None:
            self._stream.wait_event(self._event)
            self._event = None

    __del__ = wait


def _cpu_info(name: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def device_name() -> str:
    if is_accelerator():
        return _runtime().get_device_name()
    return f"{_cpu_info('model name') or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def peak_tflops(name: str | None = None) -> float | None:
    """The dense 16-bit peak of the present device, or of the card of that name. None if it is not known."""
    return next((peak for card, peak in _PEAK_TFLOPS.items() if re.search(card, name or device_name())), None)


@functools.cache
def _cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint((_cpu_info("flags") or _cpu_info("Features")).split())


def has_fast_matmul(dtype: torch.dtype, kind: str | None = None) -> bool:
    """False for 16-bit floats on a CPU that lacks instructions for them, where fp32 is up to 80 times faster."""
    if (kind or device_type()) != "cpu" or dtype.itemsize > 2:
        return True
    return dtype == torch.bfloat16 and _cpu_has_bf16()


@functools.cache
def has_grouped_matmul(dtype: torch.dtype, kind: str) -> bool:
    """Whether torch has a fast grouped matmul for this dtype and kind of device."""
    if not hasattr(torch.nn.functional, "grouped_mm"):
        return False
    if kind == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 0)
    return kind == "cpu" and dtype in (torch.float32, torch.bfloat16) and has_fast_matmul(dtype, kind)


def has_grouped_kernel(dtype: torch.dtype) -> bool:
    """Whether torch's grouped matmul is one kernel on this card. Others copy the offsets to the host, and loop."""
    is_there = device_type() == "cuda" and has_grouped_matmul(dtype, "cuda")
    return is_there and torch.cuda.get_device_capability()[0] in (9, 10)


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
    """Set the default generator to `state` inside the block, and restore its previous state afterwards."""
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


def use_deterministic_kernels() -> None:
    """Make the vendors' kernels deterministic, as ours always are. Call it before joining a job."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # it is slow
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if os.environ.get("HCCL_DETERMINISTIC", "").lower() != "strict":
        os.environ["HCCL_DETERMINISTIC"] = "true"


def keep_freed_memory() -> None:
    """On a CPU, make glibc reuse freed blocks as an accelerator's allocator does, which avoids page faults."""
    if not is_accelerator() and platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(most_mapped_blocks, 0)


def release_cached_memory() -> None:
    """Hand an accelerator's freed memory back to the driver, so that another allocator or process can have it."""
    if is_accelerator():
        _runtime().empty_cache()


def peak_memory_bytes() -> int:
    """The most that tensors have held on an accelerator; on a CPU, the peak resident size of the process."""
    if is_accelerator():
        return _runtime().max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # unlike ru_maxrss, this does not inherit the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Does nothing on a CPU, where the peak is that of the whole process."""
    if is_accelerator():
        _runtime().reset_peak_memory_stats()


def memory_bytes() -> int:
    """The total memory of the present accelerator."""
    return _runtime().mem_get_info()[1]


def peak_reserved_bytes() -> int | None:
    """The most that an accelerator's allocator has held, gaps included. HCCL's and NCCL's buffers come on top."""
    return _runtime().max_memory_reserved() if is_accelerator() else None


def memory_in_use() -> dict[str, int]:
    """Memory figures in bytes, under Megatron's names. A CPU reports only its peak."""
    figures = {"mem-max-allocated-bytes": peak_memory_bytes()}
    if is_accelerator():
        figures["mem-allocated-bytes"] = _runtime().memory_allocated()
        figures["mem-reserved-bytes"] = _runtime().memory_reserved()
    return figures


def describe() -> str:
    """The device's type, name and memory, and its distributed backend."""
    memory = f" with {memory_bytes() / 2**30:.0f} GiB" if is_accelerator() else ""
    return f"{device_type()}, {device_name()}{memory}, {distributed_backend()}"


def profiler(
    folder: str,
    worker: str,
    steps: int,
    *,
    with_host: bool,
    level: str,
    export_type: str,
    data_simplification: bool,
    **detail: bool,
) -> Any:
    """A profiler that records from `start()`, and writes into `folder` after `steps` calls of `step()`, or at `stop()`.

    `detail` holds the options that torch's and torch_npu's profilers have in common.
    """
    tools: Any = torch.profiler
    extra = {}
    if device_type() == "npu":
        tools = importlib.import_module("torch_npu.profiler")
        is_detailed = level in ("level1", "level2")
        extra["experimental_config"] = tools._ExperimentalConfig(
            profiler_level=getattr(tools.ProfilerLevel, _NPU_PROFILE_LEVELS[level]),
            aic_metrics=tools.AiCMetrics.PipeUtilization if is_detailed else tools.AiCMetrics.AiCoreNone,
            export_type=export_type,
            data_simplification=data_simplification,
        )
    # Shapes, stacks and allocations belong to the host's ops.
    kinds = {device_type(), "cpu"} if with_host or any(detail.values()) else {device_type()}
    # torch_npu's profiler warns of an incomplete trace if it is stopped while recording, so end with NONE.
    action = tools.ProfilerAction
    actions = [*[action.RECORD] * (steps - 1), action.RECORD_AND_SAVE, action.NONE]
    return tools.profile(
        activities=[getattr(tools.ProfilerActivity, kind.upper()) for kind in sorted(kinds)],
        schedule=lambda step: actions[min(step, steps)],
        on_trace_ready=tools.tensorboard_trace_handler(folder, worker),
        **detail,
        **extra,
    )
