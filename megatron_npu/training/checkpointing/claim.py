"""Ensures that only one job writes to a folder of checkpoints.

A job keeps a claim file in the folder, and rewrites it every few seconds as a heartbeat. File locks would not do: on
many shared file systems they are local to a node, and on some a dead node's lock is never released. No two machines'
clocks are compared.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.utils import print_rank_0

_HEARTBEAT_SECONDS = 2.0
_SILENCE_SECONDS = 30.0  # after which a job that cannot be looked up counts as dead
_LONGEST_PAUSE_SECONDS = 0.3
_LIVE, _LOST = ".claim", ".claim-lost"


class Claim:
    """Held by one process. `flag` is what messages call the folder."""

    def __init__(self, folder: Path, flag: str = "--save") -> None:
        self.folder, self._flag = folder, flag
        self._file = folder / f".{secrets.token_hex(8)}{_LIVE}"
        self._owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        self._first_seen: dict[Path, tuple[bytes, float]] = {}  # other jobs' records, and when
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="claim", daemon=True)

    def try_to_take(self) -> bool:
        """False, after a short pause, while it is not yet known whether another job is alive."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._owner["place"] = _place(self.folder)
        if is_taken := self._try_to_acquire():
            self._heartbeat.start()
        return is_taken

    def check(self) -> None:
        """Call it before each change to the folder. Another job may have taken over while this one was frozen."""
        if self._file.with_suffix(_LOST).exists():
            raise CheckpointError(
                f"another job took over {self._flag} {self.folder} while this one was silent for "
                f"{_SILENCE_SECONDS:.0f} s, so this one stops without saving. The checkpoints there are that job's now"
            )
        while not self._file.exists():  # someone has deleted the file or the folder
            self.folder.mkdir(parents=True, exist_ok=True)
            self._try_to_acquire()

    def release(self) -> None:
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join(_HEARTBEAT_SECONDS)
        for file in (self._file, self._file.with_suffix(_LOST)):
            with contextlib.suppress(OSError):
                file.unlink()

    def _try_to_acquire(self) -> bool:
        """Write and then look, so that of two jobs that start together at least one sees the other and steps back."""
        for other in self._others():
            self._remove_if_dead(other)
        if not self._others():
            self._file.write_bytes(self._record(0))
            if not self._others():
                return True
            self._file.unlink()
        time.sleep(secrets.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))
        return False

    def _others(self) -> list[Path]:
        return [file for file in self.folder.iterdir() if file.suffix == _LIVE and file != self._file]

    def _record(self, beat: int) -> bytes:
        return json.dumps(self._owner | {"beat": beat}).encode()

    def _send_heartbeats(self) -> None:
        beats = itertools.count(1)
        while not self._released.wait(_HEARTBEAT_SECONDS):
            # In place, which needs no free space and does not bring back a file that has been taken away.
            with contextlib.suppress(OSError), self._file.open("r+b") as file:
                file.write(self._record(next(beats)))
                file.flush()
                os.fsync(file.fileno())

    def _remove_if_dead(self, file: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # its job has just ended
            record = file.read_bytes()  # opened anew, which makes NFS ask its server
            owner = _parsed(record)
            job = f"process {owner.get('pid', '?')} on {owner.get('host', 'an unknown host')}"
            if self._owner["place"] and owner.get("place") == self._owner["place"] and owner.get("started"):
                if _start_time(owner.get("pid")) != owner["started"]:
                    return file.unlink()
            elif file not in self._first_seen:
                self._first_seen[file] = record, time.monotonic()
                return print_rank_0(
                    f"{self.folder} is claimed by {job}; waiting {_SILENCE_SECONDS:.0f} s for a sign of life"
                )
            elif record == self._first_seen[file][0]:
                if time.monotonic() - self._first_seen[file][1] > _SILENCE_SECONDS:
                    file.rename(file.with_suffix(_LOST))
                return None
            raise CheckpointError(
                f"{self._flag} {self.folder} is in use by another job ({job}), and two jobs would replace and delete "
                f"each other's checkpoints. Stop that job, or give this one another {self._flag}"
            )


@contextlib.contextmanager
def claiming(folder: str | Path | None, flag: str = "--save") -> Iterator[Claim | None]:
    """Rank 0 holds the folder while this is open, and the others get None. All ranks must enter it."""
    if not folder:
        yield None
        return
    flag = named(flag)
    claim = Claim(Path(folder), flag) if ranks.rank() == 0 else None
    try:
        is_taken = False
        while not is_taken:  # the ranks sync after each try, so that the wait cannot exceed a short timeout
            with ranks.together(f"write to {flag} {folder}"):
                is_taken = claim is None or claim.try_to_take()
            is_taken = ranks.holds_on_all(is_taken, f"{folder} is free")
        yield claim
    finally:
        if claim is not None:
            claim.release()


def _parsed(record: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(record))
    except (ValueError, TypeError):  # it is being written, or its job was killed just then
        return {}


def _place(folder: Path) -> str | None:
    """Equal for two jobs only if they see each other's processes, and the claim is no copy from another folder."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {folder.resolve()}"
    except OSError:
        return None


def _start_time(pid: object) -> str | None:
    """The start time tells a process from a later one with the same pid. None if the process has ended."""
    if not isinstance(pid, int):
        return None
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (OSError, ValueError):
        return None
    return None if state in ("Z", "X") else fields[18]
