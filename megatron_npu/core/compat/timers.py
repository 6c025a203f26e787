"""Named stopwatches, reported over all ranks. Each start and stop waits for the device."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives, phases, rank_times
from megatron_npu.errors import ConfigError

_LOG_OPTIONS = ("max", "minmax", "all")
_MOST_DETAILED_LEVEL = 2


class Timer:
    def __init__(self, name: str) -> None:
        self.name = name
        self._barrier_group: dist.ProcessGroup | None = None
        self._since: float | None = None
        self._elapsed = self._active = 0.0

    def set_barrier_group(self, barrier_group: dist.ProcessGroup | None) -> None:
        self._barrier_group = barrier_group

    def _now(self, barrier: bool) -> float:
        if barrier and dist.is_initialized():
            with phases.phase(phases.Transfer("barrier")):
                dist.barrier(self._barrier_group)
        device.synchronize()
        return time.perf_counter()

    def start(self, barrier: bool = False) -> None:
        if self._since is not None:
            raise ConfigError(f"the timer {self.name!r} is running already; stop it first")
        self._since = self._now(barrier)

    def stop(self, barrier: bool = False) -> None:
        if self._since is None:
            raise ConfigError(f"the timer {self.name!r} is not running; start it first")
        seconds, self._since = self._now(barrier) - self._since, None
        self._elapsed += seconds
        self._active += seconds

    def reset(self) -> None:
        self._elapsed, self._since = 0.0, None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Seconds since the last reset. A running timer goes on running."""
        if is_running := self._since is not None:
            self.stop(barrier)
        seconds = self._elapsed
        if reset:
            self.reset()
        if is_running:
            self.start()
        return seconds

    def active_time(self) -> float:
        """Total seconds, which `reset` does not clear."""
        return self._active


class _UnusedTimer(Timer):
    """A timer above the log level. It does nothing, and so never waits for the device."""

    def start(self, barrier: bool = False) -> None:
        pass

    def stop(self, barrier: bool = False) -> None:
        pass

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        raise ConfigError(f"the timer {self.name!r} is above the log level, so it has not run; lower its log_level")


def seconds_by_rank(seconds: Sequence[float]) -> list[list[float]]:
    """For each of this rank's figures, those of all ranks."""
    own = torch.tensor([seconds], dtype=torch.float32, device=device.current_device())
    return collectives.all_gather(own, collectives.world(), "the ranks' times").wait().t().tolist()


class Timers:
    """`timers(name, log_level)` gives a timer, which runs only if its level (default 2) is within `log_level`."""

    def __init__(self, log_level: int, log_option: str) -> None:
        if log_option not in _LOG_OPTIONS:
            raise ConfigError(f"log_option is {log_option!r}; use one of {', '.join(_LOG_OPTIONS)}")
        self._log_level, self._log_option = log_level, log_option
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        if name not in self._timers:
            if (_MOST_DETAILED_LEVEL if log_level is None else log_level) > self._log_level:
                return _UnusedTimer(name)
            self._timers[name] = Timer(name)
        return self._timers[name]

    def _gather(
        self, names: Sequence[str] | None, normalizer: float, reset: bool, barrier: bool
    ) -> dict[str, dict[int, float]]:
        """By name, the seconds of each rank that has run that timer. All ranks must give the same names."""
        if not normalizer > 0:
            raise ConfigError(f"normalizer is {normalizer}; use more than 0")
        names = list(self._timers) if names is None else names
        if barrier and dist.is_initialized():
            with phases.phase(phases.Transfer("barrier")):
                dist.barrier()
        own = [self._timers[name].elapsed(reset) / normalizer if name in self._timers else 0.0 for name in names]
        rows = zip(names, seconds_by_rank(own) if own else [], strict=True)
        return {name: {rank: time for rank, time in enumerate(row) if time > 0} for name, row in rows if any(row)}

    def get_all_timers_string(
        self, names: Sequence[str] | None = None, normalizer: float = 1.0, reset: bool = True, barrier: bool = False
    ) -> str | None:
        """All ranks must call this, `log` and `write`."""
        return rank_times.times_table(self._gather(names, normalizer, reset, barrier), self._log_option)

    def log(
        self,
        names: Sequence[str],
        rank: int | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Print on `rank`, by default the last."""
        text, world = self.get_all_timers_string(names, normalizer, reset, barrier), collectives.world()
        if text is not None and world.rank == (world.size - 1 if rank is None else rank):
            print(text, flush=True)

    def write(
        self,
        names: Sequence[str],
        writer: Any,
        iteration: int,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Give a TensorBoard writer, if this rank has one, the slowest rank's seconds as `NAME-time`."""
        for name, row in self._gather(names, normalizer, reset, barrier).items():
            if writer is not None:
                writer.add_scalar(f"{name}-time", max(row.values()), iteration)
