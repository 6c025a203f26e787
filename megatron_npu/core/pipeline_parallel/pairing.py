"""Runs one micro-batch's forward pass together with another's backward pass."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from megatron_npu.core.ops.weight_gradients import WeightGradientQueue


@dataclasses.dataclass(frozen=True)
class ReadyPass:
    """A pass whose inputs have arrived. Calling it runs it whole."""

    model: Any  # the chunk
    # Sets what belongs to this pass: the virtual rank, no_sync, and its name for the timers and the watchdog. It may be
    # left and entered again, to let the other pass run in between.
    context: Callable[[], contextlib.AbstractContextManager[Any]]
    work: Callable[[], None]  # runs once, in that context

    def __call__(self) -> None:
        with self.context():
            self.work()


def run_pair(forward: ReadyPass, backward: ReadyPass, weight_gradients: WeightGradientQueue) -> None:
    """Neither pass needs the other. What is left in the queue runs once the results of both are on their way."""
    forward()
    with weight_gradients.collecting():
        backward()
