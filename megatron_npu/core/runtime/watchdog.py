"""Tracks the transfer that this rank is waiting for, and reports it when the wait times out.

A wait on gloo blocks the host and raises an error. A wait on nccl or hccl blocks only the device's stream, so the host
hangs somewhere else, and the backend ends the job without naming the transfer. A thread therefore polls the device's
work.
"""

import atexit
import contextlib
import dataclasses
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.errors import named, print_error

_POLL_SECONDS = 0.25
_MOST_LEAD_SECONDS = 30  # by which the report precedes the timeout, at which the backend may abort


@dataclasses.dataclass(eq=False)
class Watch:
    description: str
    is_done: Callable[[], bool]
    timeout_seconds: float
    started: float = dataclasses.field(default_factory=time.monotonic)
    is_reported: bool = False
    advice: str = "look for the first error in the other ranks' logs"


_watches: dict[Watch, None] = {}  # oldest first
_thread: threading.Thread | None = None
_action = ""
_blocked_on: str | None = None


def this_rank() -> str:
    return f"rank {dist.get_rank() if dist.is_initialized() else os.environ.get('RANK', 0)} on {socket.gethostname()}"


def end_process(message: str | None = None, status: int = 1) -> NoReturn:
    """Exit at once, from any thread. An orderly exit would wait for collectives that cannot finish."""
    try:
        if message:
            print_error(message)
        sys.stdout.flush()
    finally:
        os._exit(status)


@contextlib.contextmanager
def ending_after(seconds: float, message: str) -> Iterator[None]:
    """Ends the process with `message` if the block, which may be uninterruptible, takes longer than `seconds`."""
    (timer := threading.Timer(min(seconds, threading.TIMEOUT_MAX), end_process, [message])).daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def during(action: str) -> Iterator[None]:
    """Name the schedule's action in the description of each collective that it starts."""
    global _action
    outer, _action = _action, action
    try:
        yield
    finally:
        _action = outer


def in_context(description: str) -> str:
    return f"{description}, during {_action}" if _action else description


@contextlib.contextmanager
def blocked_on(description: str) -> Iterator[None]:
    global _blocked_on
    _blocked_on = description
    try:
        yield
    finally:
        _blocked_on = None


def waiting_for() -> str | None:
    """The transfer that the device is waiting for, or else the host. Any thread may call this."""
    return next((watch.description for watch in _unfinished()), _blocked_on)


def needs_watching(tensor: torch.Tensor, group: dist.ProcessGroup) -> bool:
    """False for gloo, whose work must not be polled: a receive stays incomplete until it is waited for."""
    return not (tensor.is_cpu or tensor.is_meta) and dist.get_backend(group) not in ("gloo", "fake")


def backend_timeout_seconds(group: dist.ProcessGroup, place: torch.device) -> float:
    """The timeout of a process group that was created elsewhere. torch has no public way to read it."""
    try:
        return group._get_backend(place).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):
        return float("inf")


def watch(description: str, is_done: Callable[[], bool], timeout_seconds: float) -> Watch:
    global _thread
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_poll_forever, args=[device.current_device()], name="watchdog", daemon=True)
        _thread.start()
        atexit.register(_watches.clear)  # before torch_npu's own handler, after which no event may be queried
    _watches[entry := Watch(description, is_done, timeout_seconds)] = None
    return entry


@contextlib.contextmanager
def reading_data(timeout_seconds: float) -> Iterator[None]:
    """Watches the reading of a batch. A stalled disk may block all ranks alike, and then no transfer times out."""
    entry = watch("its next samples", lambda: False, timeout_seconds)
    entry.advice = "check the disk that holds the data and its caches"
    try:
        yield
    finally:
        _watches.pop(entry, None)


def follow_stream(entry: Watch) -> None:
    """Polls an event after the work instead of the work itself, which would keep its tensors alive."""
    entry.is_done = device.record_event().query


def _unfinished() -> Iterator[Watch]:
    for entry in list(_watches):
        with contextlib.suppress(RuntimeError):  # a device in error has finished nothing
            if entry.is_done():
                _watches.pop(entry, None)
                continue
        yield entry


def _poll_forever(place: torch.device) -> None:
    device.set_device(place.index or 0)  # a new thread starts on device 0
    while True:
        time.sleep(_POLL_SECONDS)
        _report_or_exit(list(_unfinished()))


def _report_or_exit(unfinished: list[Watch]) -> None:
    for entry in unfinished:
        age, timeout = time.monotonic() - entry.started, entry.timeout_seconds
        if not entry.is_reported and age > timeout - min(timeout / 4, _MOST_LEAD_SECONDS):
            # Later work is queued behind the first, so a few entries tell the whole story.
            print_error(
                f"{this_rank()} has waited {age:.0f} s for {'; and for '.join(w.description for w in unfinished[:4])}. "
                f"The job ends after {timeout:.0f} s ({named('--distributed-timeout-minutes')}): {entry.advice}"
            )
            for other in unfinished:
                other.is_reported = True
        elif age > timeout:
            end_process()
