"""What is installed, and whether it fits. Nothing here imports torch."""

import os
import platform
from collections.abc import Iterator

from megatron_npu import __version__, installation
from megatron_npu.tools.doctor.report import Finding, Table

TABLE = Table({"part": 12, "version": 44})
_OLDEST_TORCH = (2, 7, 1)
_SETTINGS = (
    *("MEGATRON_NPU_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE"),
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING", "HCCL_DETERMINISTIC", "HCCL_BUFFSIZE", "HCCL_ALGO"),
)


def _cann(extension: str | None) -> Finding:
    """Another CANN than the published one often works, so the checks that follow are left to decide."""
    found, wanted = installation.cann_version(), installation.CANN_OF_TORCH_NPU.get(extension or "")
    if extension is None:
        return Finding("CANN", [found or "not found"], remark="needed only on an NPU")
    if installation.cann_home() is None:
        if os.environ.get("MEGATRON_NPU_DEVICE") in ("cpu", "cuda"):
            return Finding("CANN", ["not found"], remark="needed only on an NPU")
        return Finding("CANN", ["not found"], f"install CANN {wanted or ''} and source its set_env.sh")
    remark = f"but torch_npu {extension} is published for CANN {wanted}"
    if wanted is None:
        remark = f"but our table lacks torch_npu {extension}: see its release notes for the CANN that it needs"
    fits = found is not None and wanted is not None and found.lower().startswith(wanted.lower().removesuffix(".0"))
    return Finding("CANN", [found or f"unknown, in {installation.cann_home()}"], remark=None if fits else remark)


def check_versions() -> Iterator[Finding]:
    yield Finding("megatron_npu", [__version__])
    yield Finding("Python", [f"{platform.python_version()} on {platform.system()} {platform.machine()}"])
    torch, extension = installation.version_of("torch"), installation.version_of("torch_npu")
    is_old = torch is not None and installation.release_of(torch) < _OLDEST_TORCH
    yield Finding("torch", [torch or "not found"], "install torch 2.7.1 or later" if is_old else None)
    if extension is None:
        yield Finding("torch_npu", ["not installed"], remark="needed only on an NPU")
    else:
        yield Finding("torch_npu", [extension], installation.torch_mismatch())
    yield _cann(extension)
    for name, lowest in installation.LOWEST_VERSIONS.items():
        found = installation.version_of(name)
        fits = found is not None and installation.release_of(found) >= installation.release_of(lowest)
        remark = None if fits else f"Hugging Face models need {lowest} or later"
        yield Finding(name, [found or "not installed"], remark=remark)
    if settings := [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]:
        yield Finding("environment", [" ".join(settings)])
