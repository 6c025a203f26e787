"""Times the phases of a step. Each rank records its own times, which are gathered only at log lines."""

import argparse
import contextlib
import socket
from collections.abc import Callable, Iterator

import numpy as np
import torch

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime import collectives, phases
from megatron_npu.core.runtime.rank_times import times_table
from megatron_npu.options import from_flags
from megatron_npu.training.flags.monitoring import MetricsFlags
from megatron_npu.training.health import phase_names, stragglers
from megatron_npu.training.health.stragglers import BULK_GROUPS, TIMES, WORK, Stage, Timings
from megatron_npu.training.metrics.record import Event
from megatron_npu.training.utils import is_last_rank, print_rank_last

# The steps since the last line are judged, up to _MOST_STEPS. Earlier steps are added to make up _USUAL_STEPS.
_MOST_STEPS, _USUAL_STEPS = 32, 6
_LEAST_STEPS, _LEAST_AT_THE_END = 3, 2
_FIGURES = (*TIMES, *WORK)


def _from_all_ranks(own: list[float]) -> np.ndarray:
    """All-gather this rank's figures into [ranks, figures]."""
    row = device.to_device(torch.tensor([own], dtype=torch.float32, device="cpu"))
    return collectives.all_gather(row, collectives.world(), "the ranks' times").wait().cpu().numpy().astype(float)


def _figures_of(step: phases.Step) -> list[float]:
    figures = dict.fromkeys(_FIGURES, 0.0) | step.work | {"step": sum(step.seconds.values()), "starved": step.starved}
    for path, seconds in step.seconds.items():
        if name := phase_names.judged_name(path):
            figures[name] += seconds
    return [figures[name] for name in _FIGURES]


class Timing:
    """Every rank must make the same calls. They do nothing unless a flag asks, and only the last rank gets results."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._flags = from_flags(MetricsFlags, args)
        self._recorder: phases.Recorder | None = None
        self._hosts: tuple[str, ...] = ()
        self._stages: tuple[Stage, ...] = ()
        self._steps_run = self._steps_judged = 0

    @contextlib.contextmanager
    def recording(self, stage: Callable[[], Stage]) -> Iterator[None]:
        if self._flags.log_straggler:
            self._hosts, self._stages = zip(*ranks.gather_on_all((socket.gethostname(), stage())), strict=True)
        with phases.recording(_MOST_STEPS) if self._flags.times_phases else contextlib.nullcontext() as self._recorder:
            yield

    def after_step(self, has_run: bool) -> None:
        """Drop the times of a step that was not run, and of the first step, which is warm-up."""
        self._steps_run += has_run
        if self._recorder is not None and not (has_run and self._steps_run > 1):
            self._recorder.steps.pop()

    def forget_totals(self) -> None:
        if self._recorder is not None:
            self._recorder.take_totals()

    def _table(self, steps: int) -> dict[str, dict[int, float]]:
        """Seconds by row and rank, without the zeros. If `steps` is 0, only saving and evaluating are listed."""
        flags = self._flags
        totals = {} if self._recorder is None else self._recorder.take_totals()
        if self._recorder is None or not (flags.timing_log_level or flags.log_timers_to_tensorboard):
            return {}
        own = dict.fromkeys(phase_names.BY_LEVEL[flags.timing_log_level or 1] if steps else phase_names.TOTALS, 0.0)
        for path, seconds in totals.items():
            for name in own.keys() & phase_names.table_names(path):
                own[name] += seconds if name in phase_names.TOTALS else seconds / steps
        rows = zip(own, _from_all_ranks(list(own.values())).T.tolist(), strict=True)
        return {name: {rank: time for rank, time in enumerate(row) if time} for name, row in rows if any(row)}

    def report(self, steps: int) -> dict[str, float]:
        """Print the table for the `steps` steps since the last call. Returns the figures for the sinks."""
        table, flags = self._table(steps), self._flags
        if flags.timing_log_level and (text := times_table(table, flags.timing_log_option)):
            print_rank_last(text)
        return {f"{name}-time": max(row.values()) for name, row in table.items() if flags.log_timers_to_tensorboard}

    def stragglers(self, is_last: bool = False) -> list[Event]:
        """Call it after `report`, which has read the device's clock."""
        recorder, new = self._recorder, self._steps_run - self._steps_judged
        if recorder is None or len(self._hosts) < 2 or not new:
            return []
        if len(recorder.steps) < (_LEAST_AT_THE_END if is_last else _LEAST_STEPS):
            return []
        self._steps_judged, steps = self._steps_run, list(recorder.steps)[-max(new, _USUAL_STEPS) :]
        own = [recorder.groups.get(name, -1) for name in BULK_GROUPS] + [x for s in steps for x in _figures_of(s)]
        groups, figures = np.split(_from_all_ranks(own), [len(BULK_GROUPS)], axis=1)
        if not is_last_rank():
            return []
        by_name = dict(zip(_FIGURES, figures.reshape(len(figures), len(steps), -1).transpose(2, 0, 1), strict=True))
        timings = Timings(by_name, dict(zip(BULK_GROUPS, groups.T, strict=True)), self._hosts, self._stages)
        return stragglers.judge(timings, stragglers.ACCELERATOR if device.is_accelerator() else stragglers.CPU)
