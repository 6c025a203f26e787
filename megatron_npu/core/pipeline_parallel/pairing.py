"""Runs one micro-batch's forward pass together with another's backward pass.

Each pass runs until it would wait for a transfer of an MoE layer, and then switches to the other. So the forward
pass's first MoE layer overlaps with the backward pass's last. When a pass has no MoE layer left, the other runs alone.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.runtime import turns
from megatron_npu.core.utils import get_model_config

# Room for the linear layers between two MoE layers' experts. Each waiting gradient keeps two tensors alive.
_MOST_DEFERRED = 8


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


class _BoundedQueue(WeightGradientQueue):
    """A run of dense layers has no transfer at which to empty the queue, and must not keep all its activations."""

    def add(self, work: Callable[[], object], weight: Tensor | None = None) -> None:
        super().add(work, weight)
        if len(self) > _MOST_DEFERRED:
            self.run_next()


def run_pair(forward: ReadyPass, backward: ReadyPass, weight_gradients: WeightGradientQueue) -> None:
    """Neither pass needs the other. What is left in the queue runs once the results of both are on their way."""
    deferred, features = _BoundedQueue(), get_model_config(backward.model).features
    defers = features.moe_fb_overlap or features.delay_wgrad_compute

    @contextlib.contextmanager
    def backward_context() -> Iterator[None]:
        with backward.context(), deferred.collecting() if defers else contextlib.nullcontext():
            yield

    turns.run_in_turns(
        turns.Side(forward.work, forward.context), turns.Side(backward.work, backward_context, deferred.run_all)
    )
    weight_gradients.add(deferred.run_all)
