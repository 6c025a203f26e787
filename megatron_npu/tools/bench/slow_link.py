"""A loopback of 1 Gbit/s, in a network namespace of this process's own. The host's interfaces are never touched."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from megatron_npu.core import device

_OUTER_NAMESPACE = "MEGATRON_NPU_OUTER_NETWORK"
_BRING_UP = ("ip", "link", "set", "lo", "up", "mtu", "9000")
_SHAPE = ("tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1gbit", "burst", "256kb", "latency", "200ms")
_UNSHAPE = ("tc", "qdisc", "del", "dev", "lo", "root")


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def _environment() -> dict[str, str]:
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # or torch warns that there is no name server
    return {**quiet, **os.environ, "PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin", "GLOO_SOCKET_IFNAME": "lo"}


def _unshare() -> list[str]:
    return ["unshare", "-n" if os.geteuid() == 0 else "-rn"]


def is_private() -> bool:
    """Whether `rerun_privately` started this very process, in a namespace other than its own."""
    outer = os.environ.get(_OUTER_NAMESPACE)
    return (
        outer is not None and outer != _namespace() and os.environ.get(f"{_OUTER_NAMESPACE}_PID") == str(os.getppid())
    )


def why_impossible() -> str | None:
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool, path=_environment()["PATH"])]:
        return f"{' and '.join(missing)} not found; they come with util-linux and iproute2"
    trial = [*_unshare(), "sh", "-c", f"{' '.join(_BRING_UP)} && {' '.join(_SHAPE)}"]
    result = subprocess.run(trial, env=_environment(), capture_output=True, text=True)
    return None if result.returncode == 0 else result.stderr.strip() or "the namespace could not be set up"


def rerun_privately(argv: Sequence[str]) -> int:
    """Run `megatron-npu ARGV` in a new namespace, and return its exit status."""
    environment = {**_environment(), _OUTER_NAMESPACE: _namespace(), f"{_OUTER_NAMESPACE}_PID": str(os.getpid())}
    return subprocess.run([*_unshare(), sys.executable, "-m", "megatron_npu", *argv], env=environment).returncode


class Link:
    def __init__(self) -> None:
        if not is_private():
            raise RuntimeError("refusing to shape the loopback of a namespace that is not our own")
        subprocess.run(_BRING_UP, check=True)
        self._is_slow = False

    def set_slow(self, is_slow: bool) -> None:
        if is_slow != self._is_slow:
            subprocess.run(_SHAPE if is_slow else _UNSHAPE, check=True)
            self._is_slow = is_slow


def link_or_rerun(argv: Sequence[str]) -> Link | None:
    """The link to shape, or None if there is none. On a CPU, this first reruns `megatron-npu ARGV` in a new namespace.

    The calling process then exits with the status of that run.
    """
    if is_private():
        return Link()
    if not device.is_accelerator():
        if (reason := why_impossible()) is None:
            sys.exit(rerun_privately(argv))
        print(f"measuring the plain link only, because no slow one can be made: {reason}")
    return None
