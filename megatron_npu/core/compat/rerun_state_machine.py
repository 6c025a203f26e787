"""Megatron's checks of a step's results, in its default mode: a bad result is reported, and no step is run again."""

import enum
import math
import warnings
from collections.abc import Callable
from typing import Any

from megatron_npu.core.runtime import collectives
from megatron_npu.errors import ConfigError


class RerunMode(str, enum.Enum):
    DISABLED = "disabled"


class RerunStateMachine:
    def __init__(self) -> None:
        self._is_in_step = False
        self._samples: dict[str, tuple[int, float]] = {}  # by context: how many were seen, and the largest

    def get_mode(self) -> RerunMode:
        return RerunMode.DISABLED

    def set_mode(self, mode: RerunMode | str) -> None:
        if mode != RerunMode.DISABLED:
            raise ConfigError(f"the rerun mode {mode!r} is not supported; leave it disabled")

    def should_run_forward_backward(self, data_iterator: Any) -> bool:
        """For `while machine.should_run_forward_backward(...)`, so that its body runs once."""
        self._is_in_step = not self._is_in_step
        return self._is_in_step

    def should_checkpoint_and_exit(self) -> tuple[bool, bool, int]:
        """Whether to save, whether to exit, and the status. Only a rerun could ask for either."""
        return False, False, 0

    def validate_result(
        self,
        result: Any,
        rejection_func: Callable[[Any], Any],
        message: str = "unexpected result",
        comparison_func: Callable[[Any, Any], float] | None = None,
        tolerance: float = 0.0,
        fatal: bool = True,
    ) -> None:
        """Raise if `rejection_func` rejects the result, or warn if it is not `fatal`."""
        if rejection_func(result):
            text = f"rank {collectives.world().rank} rejected the result {result}: {message}"
            if fatal:
                raise RuntimeError(text)
            warnings.warn(text, stacklevel=2)

    def is_unexpectedly_large(
        self, result: Any, threshold: float, context: str, num_samples: int = 100, resample: bool = False
    ) -> bool:
        """Whether a finite result is `threshold` times the largest of the context's first `num_samples`, or more."""
        size = abs(float(result.detach() if hasattr(result, "detach") else result))
        if not math.isfinite(size):
            return False
        count, largest = (0, 0.0) if resample else self._samples.get(context, (0, 0.0))
        if count < num_samples:
            self._samples[context] = count + 1, max(largest, size)
            return False
        return size >= largest * threshold


_machine = RerunStateMachine()


def get_rerun_state_machine() -> RerunStateMachine:
    return _machine
