"""Stands in for torch_npu: `torch.npu` and the backend `hccl`, over the device that device.cpp defines.

Its work is done at once, so streams are empty and events read the host's clock. Random ops draw from the host's
generator. Ascend's own ops are the stand-ins of tests/core/ops/npu.
With this folder and the checkout on PYTHONPATH, any command runs on it.
"""

import atexit
import contextlib
import json
import os
import sys
import time
import traceback
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

from tests.core.ops.npu.harness import Record, stand_in_kernels
from tests.device.host_fallbacks import refuse_without_kernel
from tests.device.vector_cores import refuse_if_slow

simulated = cpp_extension.load("simulated_npu", [str(Path(__file__).with_name("device.cpp"))], extra_cflags=["-O0"])
npu_fusion_attention = None  # transformers imports it


def _nothing(*_):
    pass


class Event:
    wait = synchronize = _nothing

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream=None):
        self._milliseconds = 1000 * time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed
        return end._milliseconds - self._milliseconds


class Stream:
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, priority=0):
        pass

    def record_event(self):
        return Event()


npu = types.ModuleType("torch_npu.npu")
vars(npu).update(
    dict.fromkeys(("init", "synchronize", "manual_seed_all", "_is_in_bad_fork"), _nothing),
    Event=Event,
    Stream=Stream,
    current_stream=lambda *_: Stream(),
    stream=contextlib.nullcontext,
    device=contextlib.nullcontext,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 4,
    current_device=simulated.current_device,
    set_device=simulated.set_device,
    get_device_name=lambda: "Ascend910B3",
    mem_get_info=lambda: (0, 2**36),
    max_memory_allocated=lambda: 0,
    max_memory_reserved=lambda: 0,
    reset_peak_memory_stats=_nothing,
    empty_cache=_nothing,
    default_generators=[torch.default_generator] * 4,
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)


class _HcclOptions:
    __slots__ = ("hccl_config",)


def _new_hccl(facts, options):
    if options is not None:
        ((name, megabytes),) = options.hccl_config.items()
        assert name == "hccl_buffer_size" and type(megabytes) is int and megabytes > 0
    return simulated.hccl(dist.ProcessGroupGloo(facts.store, facts.group_rank, facts.group_size, facts.timeout))


_C = types.SimpleNamespace(
    _distributed_c10d=types.SimpleNamespace(ProcessGroupHCCL=types.SimpleNamespace(Options=_HcclOptions))
)
dist.Backend.register_backend("hccl", _new_hccl, extended_api=True, devices=["npu"])


def _shares_parameters(old, new):
    """As with the real one, `module.to("npu")` keeps each Parameter and so its attributes."""
    return not (old.is_meta or new.is_meta) and type(old.data) is type(new.data)


_aten = torch.library.Library("aten", "IMPL")
_aten.impl("record_stream", _nothing, "PrivateUse1")
for key in ("AutogradPrivateUse1", "PrivateUse1"):
    _aten.impl("_has_compatible_shallow_copy_type", _shares_parameters, key)


def _caller():
    """The package that called into torch."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((package for package in packages if package not in ("torch", __name__)), None)


def _rule(name, overload, arguments):
    namespace, _, op = name.partition("::")
    if namespace == "aten" and _caller() != "transformers":  # whose models we run as they are
        refuse_without_kernel(op, overload)
        refuse_if_slow(op, arguments)


def _write_record(folder):
    fallbacks = [op for op, _ in record.fallbacks]
    Path(folder, f"{os.getpid()}.calls").write_text(json.dumps({"calls": record.calls, "fallbacks": fallbacks}))


simulated.set_rule(_rule)
record, _kernels = Record(), contextlib.ExitStack()
_kernels.enter_context(stand_in_kernels(record))
if "SIMULATED_NPU_RECORDS" in os.environ:
    atexit.register(_write_record, os.environ["SIMULATED_NPU_RECORDS"])
