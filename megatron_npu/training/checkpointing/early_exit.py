"""Decides when a run exits early. The ranks must agree, as each sees a signal or a deadline at a different time."""

import signal
import threading
import time
from typing import Any

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.training.flags.checkpoints import CheckpointFlags

ON_SIGNAL = "as SIGTERM asks"


class ExitWatch:
    """While it is open, and if the run saves or asks for it, SIGTERM is deferred to the end of the step."""

    def __init__(self, flags: CheckpointFlags, started: float | None = None) -> None:
        self.flags, self._started = flags, time.monotonic() if started is None else started
        self._handles_signal = bool(flags.save or flags.exit_signal_handler)
        self._is_signalled = False
        self._previous_handler: Any = None

    def __enter__(self) -> "ExitWatch":
        if self._handles_signal and threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGTERM, self._note_signal) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)

    def _note_signal(self, *_: object) -> None:
        self._is_signalled = True

    def reason(self, iteration: int) -> str | None:
        """Why the run should exit now, or None. All ranks must call it after each step."""
        if self._handles_signal and not ranks.holds_on_all(not self._is_signalled, "they had a SIGTERM"):
            return ON_SIGNAL
        if self.flags.exit_interval and iteration % self.flags.exit_interval == 0:
            return "as --exit-interval asks"
        minutes = self.flags.exit_duration_in_mins
        if minutes and not ranks.holds_on_all(time.monotonic() - self._started < 60 * minutes, "the time is up"):
            return "as --exit-duration-in-mins asks"
        return None
