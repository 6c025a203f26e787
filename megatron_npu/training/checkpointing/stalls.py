"""Ends a save that has stopped making progress. A hung disk may block all ranks alike, so that none times out."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from megatron_npu.core.runtime import job, watchdog
from megatron_npu.errors import named


@contextlib.contextmanager
def ending_if_stalled(folder: Path) -> Iterator[None]:
    """Ends the process once the folder has not grown for a whole timeout. A lost peer is reported before that."""
    seconds, done = min(job.timeout_seconds(), threading.TIMEOUT_MAX), threading.Event()
    message = (
        f"{watchdog.this_rank()} gave up waiting for the save to {folder}, which has not grown for {seconds:.0f} s "
        f"({named('--distributed-timeout-minutes')}). Check that every node can write there, and run the command again"
    )

    def watch() -> None:
        before = None
        while not done.wait(seconds):
            with watchdog.ending_after(seconds, message):  # reading the folder may hang too
                size = _size(folder)
            if size == before and not done.is_set():
                watchdog.end_process(message)
            before = size

    threading.Thread(target=watch, name="save-watcher", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _size(folder: Path) -> int:
    try:
        return sum(file.stat().st_size for file in folder.iterdir())
    except OSError:  # it is not there yet, or a file has just been renamed
        return 0
