"""Reads a run's file into one series for each figure, and its events."""

import dataclasses
import functools
import math
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_npu.errors import ConfigError, DataError
from megatron_npu.paths import shell_path
from megatron_npu.tools.report.records import (
    PEAK_MEMORY,
    PEAK_RESERVED,
    Event,
    RankMemory,
    Record,
    Step,
    log_records,
    metrics_record,
)

LOSS = "lm loss"
_METRICS_FILES = ("metrics.jsonl", "checkpoints/metrics.jsonl")
_LONGEST_LINE = 2**22  # characters read at once, in case the file is not text


class Series(NamedTuple):
    steps: np.ndarray  # rising
    values: np.ndarray


NO_SERIES = Series(np.empty(0, np.int64), np.empty(0))


@dataclasses.dataclass(frozen=True)
class Run:
    label: str
    path: Path
    steps: np.ndarray  # the training steps that were logged, with or without a loss
    series: dict[str, Series]
    events: list[Event]
    notes: list[str]  # what was left out of the file, and why

    def get(self, *names: str) -> Series:
        """The first of these figures that the run has."""
        return next((self.series[name] for name in names if name in self.series), NO_SERIES)


def find_run(word: str) -> Path:
    try:
        word = shell_path(word)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if not word:
        raise ConfigError("a run's path is empty, as a variable that is not set is; give one")
    if not os.path.exists(word):
        raise DataError(f"{word!r} does not exist; give a metrics file, a folder that holds one, or a log")
    if not os.path.isdir(word):
        return Path(word)
    for name in _METRICS_FILES:
        if os.path.isfile(path := Path(word, name)):
            return path
    raise DataError(f"the folder {word!r} holds no {' or '.join(_METRICS_FILES)}; give the run's metrics file or log")


def default_labels(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that differ, without the names that every run's folder has."""
    parts = []
    for path in paths:
        own = list(Path(os.path.abspath(path)).parts)
        for usual in ("metrics.jsonl", "checkpoints"):
            own = own[:-1] if own[-1] == usual else own
        parts.append(tuple(own))
    length = next(n for n in range(1, max(map(len, parts)) + 1) if len({own[-n:] for own in parts}) == len(set(parts)))
    labels = [str(Path(*own[-length:])) for own in parts]
    counts = Counter(labels)
    return [f"{label} ({place})" if counts[label] > 1 else label for place, label in enumerate(labels, 1)]


class _History:
    """The records in the order of the file. They are kept by column: a million steps as objects take gigabytes."""

    def __init__(self) -> None:
        self.events: dict[Event, None] = {}
        self._iterations = array("q")  # of each row
        self._step_rows = array("q")
        self._columns: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        self._resumes: dict[int, int] = {}  # by row, the step that the run went back to
        self._digests: dict[int, int] = {}  # by step
        self._peaks: dict[tuple[int, str], float] = {}
        self._newest = -1

    def add(self, record: Record) -> None:
        if isinstance(record, Event):
            self.events[record] = None
            return
        iteration, figures = record
        if not figures:
            return
        if isinstance(record, Step):
            self._note_step(record)
        elif isinstance(record, RankMemory):
            figures = {name: max(size, self._peaks.get((iteration, name), 0)) for name, size in figures.items()}
            self._peaks |= {(iteration, name): size for name, size in figures.items()}
        row = len(self._iterations)
        self._iterations.append(iteration)
        for name, value in figures.items():
            rows, values = self._columns[name]
            rows.append(row)
            values.append(value)

    def _note_step(self, step: Step) -> None:
        """A step that comes again with other figures is a resume. A copy of a line, or a file out of order, is not."""
        row, digest = len(self._iterations), hash(tuple(step.figures.values()))
        if step.iteration < self._newest and self._digests.get(step.iteration, digest) != digest:
            message = f"the run had reached step {self._newest}, and goes on from here; the later lines are used"
            self.events[Event(step.iteration, "resume", message)] = None
            self._resumes[row] = self._newest = step.iteration
            self._peaks.clear()
        self._newest = max(self._newest, step.iteration)
        self._digests[step.iteration] = digest
        self._step_rows.append(row)

    def finished(self) -> tuple[np.ndarray, dict[str, Series], list[str]]:
        """A resume discards all that the run had logged from its step on. Of what remains, the later value wins."""
        iterations, step_rows = np.array(self._iterations), np.array(self._step_rows, np.int64)
        limits = np.full(len(iterations), math.inf)
        limits[[row - 1 for row in self._resumes]] = list(self._resumes.values())
        is_kept = iterations < np.minimum.accumulate(limits[::-1])[::-1]
        series = {}
        for name, column in self._columns.items():
            rows, values = (np.array(part)[::-1] for part in column)
            steps, latest = np.unique(iterations[rows[is_kept[rows]]], return_index=True)
            if len(steps):
                series[name] = Series(steps, values[is_kept[rows]][latest])
        steps, notes = np.unique(iterations[step_rows[is_kept[step_rows]]]), []
        if len(lost := np.setdiff1d(iterations[step_rows], steps)):
            notes.append(f"steps {lost[0]} to {lost[-1]} are left out: the run went back, and has not repeated them")
        return steps, series, notes


def _stretches(series: Series, is_so: np.ndarray, kind: str, what: str) -> Iterator[Event]:
    """One event for each unbroken stretch of logged steps."""
    edges = np.flatnonzero(np.diff(np.concatenate([[0], is_so.astype(np.int8), [0]])))
    for first, last in zip(series.steps[edges[::2]].tolist(), series.steps[edges[1::2] - 1].tolist(), strict=True):
        yield Event(first, kind, what + (f", in each logged step up to {last}" if last > first else ""))


def _implied_events(series: dict[str, Series]) -> Iterator[Event]:
    """Megatron's log has no events, but its figures tell of some."""
    for name in (LOSS, "grad norm"):
        figure = series.get(name, NO_SERIES)
        yield from _stretches(figure, ~np.isfinite(figure.values), "nan", f"the {name} is not finite")
    for kind, name in (("nan", "number of nan iterations"), ("skip", "number of skipped iterations")):
        figure = series.get(name, NO_SERIES)
        yield from _stretches(figure, figure.values > 0, kind, f"the {name} is above 0")


def _read_history(path: Path) -> tuple[_History, list[str]]:
    history, objects, others, first_other = _History(), 0, 0, 0
    has_log_lines = False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE), ""), 1):
            if record := metrics_record(line):
                history.add(record)
                objects += 1
            elif records := list(log_records(line)):
                for record in records:
                    history.add(record)
                has_log_lines = True
            elif line.strip():
                others, first_other = others + 1, first_other or number
    # Most lines of a log are about something else, but each line of a metrics file should be read.
    if others and objects and not has_log_lines:
        more = f", and so are {others - 1} more" if others > 1 else ""
        return history, [f"line {first_other} is not a whole JSON object with an iteration, and is left out{more}"]
    return history, []


def read_run(path: Path, label: str) -> Run:
    try:
        history, damage = _read_history(path)
    except OSError as error:
        raise DataError(f"cannot read {str(path)!r}: {error.strerror}") from None
    steps, series, notes = history.finished()
    if not series.keys() - {PEAK_MEMORY, PEAK_RESERVED}:
        raise DataError(
            f"{str(path)!r} holds no logged step or evaluation. Give a metrics file, with one JSON object a line, or a "
            "log with lines such as `iteration 3/ 10 | lm loss: 8.9 |`, as uncompressed UTF-8 text. On several nodes, "
            "only the last one prints those lines"
        )
    events = list(history.events)
    told = {event[:2] for event in events}
    for event in _implied_events(series):
        if event[:2] not in told:
            told.add(event[:2])
            events.append(event)
    return Run(label, path, steps, series, sorted(events, key=lambda event: event.iteration), damage + notes)
