"""What the checks of ops and of collectives share."""

import re
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_npu.core import device
from megatron_npu.core.ops import npu
from megatron_npu.errors import CommunicationError
from megatron_npu.tools.doctor.report import Finding

_FUSED_IN_TORCH = re.compile("attention|grouped_mm|fused|embedding_bag$")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def seconds(work: Callable[[], object]) -> float:
    """The fastest of a few rounds. Their count is fixed, as ranks must make the same calls."""
    calls, rounds = 5 if device.is_accelerator() else 1, []
    for _ in range(3):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        device.synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds)


class _Kernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if function.namespace == "npu" or _FUSED_IN_TORCH.search(name):
            self.names[name] = None
        return function(*args, **(kwargs or {}))


def kernels_of(work: Callable[[], object]) -> tuple[str, str | None]:
    """The fused kernels that `work` calls, and why it has passed one of Ascend's by, if it has."""
    before = npu.fallbacks()
    with _Kernels() as kernels:
        work()
    reasons = [f"Ascend's {op} needs {limit}" for op, limit in npu.fallbacks() - before]
    forward = [name for name in kernels.names if not re.search("_backward|_grad", name)]
    return ", ".join(forward) or "portable", "; ".join(reasons) or None


def excess(error: float, tolerance: float) -> str | None:
    return None if error <= tolerance else f"the error is above {tolerance:.0e}"


def attempt(name: str, dtype: str, check: Callable[[], Finding]) -> Finding:
    """A check that raises has failed, and the others still run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", npu.FallbackWarning)  # the table says it
            return check()
    except CommunicationError:
        raise
    except Exception as error:
        return Finding(name, [dtype], f"{type(error).__name__}: {str(error)[:400]}")
