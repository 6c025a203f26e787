"""What the checks of ops and of collectives share."""

import re
import time
import warnings
from collections.abc import Callable

import torch

from megatron_npu.core import device
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.ops.fallback import FallbackWarning, fallbacks
from megatron_npu.errors import CommunicationError
from megatron_npu.tools.doctor.report import Finding

_FUSED = re.compile("^npu_|^triton |attention|grouped_mm|fused|embedding_bag$")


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


def kernels_of(work: Callable[[], object]) -> tuple[str, str | None]:
    """The fused kernels that `work` calls, and the reason for any fallback to a portable version."""
    before = fallbacks()
    with counted() as counts:
        work()
    reasons = [f"{op}: the fused kernel needs {limit}" for op, limit in fallbacks() - before]
    fused = (
        name for name in counts.launches if _FUSED.search(name) and not re.search("_backward|attention_grad", name)
    )
    return ", ".join(dict.fromkeys(fused)) or "portable", "; ".join(reasons) or None


def excess(error: float, tolerance: float) -> str | None:
    return None if error <= tolerance else f"the error is above {tolerance:.0e}"


def attempt(name: str, dtype: str, check: Callable[[], Finding]) -> Finding:
    """A check that raises has failed, and the others still run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)  # the table says it
            return check()
    except CommunicationError:
        raise
    except Exception as error:
        return Finding(name, [dtype], f"{type(error).__name__}: {str(error)[:400]}")
