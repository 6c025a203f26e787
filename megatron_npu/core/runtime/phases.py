"""Times the phases of a run on the device's clock, without waiting for the device.

Phases nest, and time is charged only to the innermost phase. So a recomputed layer counts as the backward pass, and a
wait for another rank never counts as compute. Nothing is recorded outside a `recording` block.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from megatron_npu.core import device
from megatron_npu.core.runtime import turns

Path = tuple[Hashable, ...]  # the phases that are open, the outermost first

_READ_EVERY = 256  # marks; the completed ones are then read, and their events are reused
_MOST_MARKS = 8192  # with this many unread marks, no more inner phases are opened
_NOT_TIMED = contextlib.nullcontext()


class Transfer(NamedTuple):
    """The phase in which a rank starts a transfer, or waits for one."""

    group: str
    operation: str = ""  # "send", "receive" or "gather", where it is one of those
    is_start: bool = False


@dataclasses.dataclass
class Step:
    """One step of one rank. Its seconds leave out `starved`, the time for which a CPU's rank waited for a free core."""

    seconds: dict[Path, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    starved: float = 0.0
    work: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))


class Recorder:
    """Keeps the total of each phase, and the last `kept_steps` steps one by one."""

    def __init__(self, kept_steps: int) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=kept_steps)
        self.groups: dict[str, int] = {}  # by name, the first rank of each group that has carried a transfer
        self._totals: dict[Path, float] = collections.defaultdict(float)
        self._clock, self._owner, self._lock = device.new_clock(), threading.get_ident(), threading.Lock()
        self._path: Path = ()
        self._step: Step | None = None
        self._marks: collections.deque[tuple[Any, Path, Step | None]] = collections.deque()  # and the phase it starts

    def _enter(self, path: Path) -> None:
        with self._lock:
            self._path = path
            self._marks.append((self._clock.mark(), path, self._step))
            if len(self._marks) % _READ_EVERY == 0:
                self._read_marks()

    def _read_marks(self) -> None:
        while len(self._marks) > 1 and self._clock.has_passed(self._marks[1][0]):
            start, path, step = self._marks.popleft()
            seconds, starved = self._clock.take_span(start, self._marks[0][0])
            if path:
                self._totals[path] += seconds
            if step is not None:
                step.seconds[path] += seconds - starved
                step.starved += starved

    def accepts_phase(self) -> bool:
        """Whether the calling thread is timed. Backward's threads are, because the training thread waits for them."""
        is_ours = threading.get_ident() == self._owner
        is_ours = is_ours or torch._C._current_graph_task_id() != -1 or turns.is_paired("backward")
        if is_ours and len(self._marks) >= _MOST_MARKS:
            with self._lock:
                self._read_marks()
        return is_ours and (len(self._marks) < _MOST_MARKS or not self._path)

    @contextlib.contextmanager
    def phase(self, name: Hashable) -> Iterator[None]:
        outer = self._path
        self._enter((*outer, name))
        try:
            yield
        finally:
            self._enter(self._path[: len(outer)])

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._step = step = Step()
        self._enter(("step",))
        try:
            yield
        finally:
            self._step = None
            self._enter(())
        self.steps.append(step)

    def count(self, name: str, amount: float) -> None:
        if self._step is not None:
            self._step.work[name] += amount

    def take_totals(self) -> dict[Path, float]:
        """The seconds since the last call. The host waits for the device, and `steps` is then complete too."""
        device.synchronize()
        with self._lock:
            self._read_marks()
            totals, self._totals = self._totals, collections.defaultdict(float)
        return totals

    def close(self) -> None:
        self._clock.close()


_recorder: Recorder | None = None


@contextlib.contextmanager
def recording(kept_steps: int) -> Iterator[Recorder]:
    """Records phases inside the block. Enter it on the training thread."""
    global _recorder
    outer = _recorder
    with contextlib.closing(Recorder(kept_steps)) as _recorder:
        try:
            yield _recorder
        finally:
            _recorder = outer


def is_recording() -> bool:
    return _recorder is not None


def phase(name: Hashable) -> contextlib.AbstractContextManager[None]:
    return _recorder.phase(name) if _recorder is not None and _recorder.accepts_phase() else _NOT_TIMED


def transfer(
    group: str, first_rank: int, operation: str, is_start: bool = False
) -> contextlib.AbstractContextManager[None]:
    if _recorder is None:
        return _NOT_TIMED
    _recorder.groups[group] = first_rank
    return phase(Transfer(group, operation, is_start))


def step() -> contextlib.AbstractContextManager[None]:
    return _NOT_TIMED if _recorder is None else _recorder.step()


def count(name: str, amount: float) -> None:
    """Note an amount of work in this step, which may explain why this rank takes longer than another."""
    if _recorder is not None:
        _recorder.count(name, amount)
