"""Finds steps whose loss or gradient norm is far above the recent ones. Every rank has the same figures and state."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

from megatron_npu.training.flags.monitoring import HealthFlags

_LEAST_STEPS = 10  # the level is the median of this many steps
_NOISE_STEPS, _NEWEST_STEPS = 100, 20
_DEVIATIONS = 6
_DEVIATION_PER_MEDIAN_STEP = 1.048  # for normal noise: its standard deviation over the median change per step


class RecentValues:
    """The last values of the loss or the norm. The level and the noise are medians, which spikes do not move."""

    def __init__(self, factor: float, values: Iterable[float] = ()) -> None:
        self.factor, self.values = factor, collections.deque(values, _NOISE_STEPS)

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self.values.append(value)

    def level(self) -> float:
        return statistics.median(list(self.values)[-_LEAST_STEPS:])

    def limit(self) -> float:
        """Above this, a value is a spike. Noise is measured from step to step, so a falling curve adds none."""
        logs = [math.log(value) for value in self.values if value > 0]
        if len(logs) < _LEAST_STEPS or (level := self.level()) <= 0:
            return math.inf
        moves = [abs(b - a) for a, b in itertools.pairwise(logs)]
        # DPO's loss starts without any noise and gains it fast, which a long window would follow too late.
        noise = _DEVIATION_PER_MEDIAN_STEP * max(statistics.median(moves), statistics.median(moves[-_NEWEST_STEPS:]))
        return level * max(self.factor, math.exp(min(_DEVIATIONS * noise, 100)))


class Rollback(NamedTuple):
    """A rollback's decision to skip the samples in range(first, end)."""

    first: int
    end: int


class SpikeGuard:
    def __init__(self, flags: HealthFlags) -> None:
        self.flags, self.is_on, self.skips = flags, flags.on_spike != "ignore", flags.on_spike in ("skip", "rollback")
        self.rollbacks: list[Rollback] = []
        self.load_state({})

    def state(self) -> dict[str, Any]:
        recent = {"loss": list(self._loss.values), "norm": list(self._norm.values)}
        return {**recent, "in_a_row": self.in_a_row, "suspect": self.last_applied}

    def load_state(self, state: dict[str, Any]) -> None:
        self._loss = RecentValues(self.flags.spike_loss_factor, state.get("loss", ()))
        self._norm = RecentValues(self.flags.spike_norm_factor, state.get("norm", ()))
        self.in_a_row: int = state.get("in_a_row", 0) * self.skips  # spikes skipped since a step was applied
        # The iteration and first sample of the last applied step. If spikes continue, it harmed the weights.
        self.last_applied: tuple[int, int] | None = state.get("suspect")

    @property
    def is_lasting(self) -> bool:
        return self.in_a_row >= self.flags.spike_patience

    def passes_over(self, sample: int) -> bool:
        return any(first <= sample < end for first, end in self.rollbacks)

    def norm_limit(self, loss: float | None) -> float:
        """The largest gradient norm with which a step of this loss is applied."""
        if not self.skips:
            return math.inf
        is_usual = loss is None or (math.isfinite(loss) and loss <= self._loss.limit())
        return self._norm.limit() if is_usual else -math.inf

    def judge(self, loss: float | None, norm: float | None, iteration: int, first_sample: int) -> str | None:
        """Record a step, and return why it is a spike, if it is. After an fp16 overflow, only the loss is checked."""
        if not self.is_on:
            return None
        causes = []
        for name, value, recent in (("loss", loss, self._loss), ("gradient norm", norm, self._norm)):
            if value is not None and self.skips and not math.isfinite(value):
                causes.append(f"the {name} is {value}")
            elif value is not None and value > recent.limit():
                causes.append(f"the {name} is {value:.6g} after about {recent.level():.4g}")
        if self.skips and causes:
            self.in_a_row += 1
        elif norm is not None:
            self._loss.add(loss)
            self._norm.add(norm)
            self.in_a_row, self.last_applied = 0, (iteration, first_sample)
        return ", and ".join(causes) or None
