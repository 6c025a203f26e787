"""Stops all ranks of a job when one raises a UserError, with one message on each console and no traceback.

The failing rank posts its message in the job's key-value store. The other ranks may be stuck in a collective, so a
thread on each of them polls the store. A rank that loses a peer posts that too, and each rank then prints what it was
waiting for. The store's own node may be the frozen one, so no message or exit depends on an answer from the store.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from megatron_npu.core.runtime import watchdog
from megatron_npu.core.runtime.job import ask_store, attempt_name, is_under_torchrun, timeout_seconds
from megatron_npu.errors import USER_ERROR_STATUS, CommunicationError, UserError, print_error
from megatron_npu.limits import explaining_lack_of_memory

_POLL_SECONDS = 0.5
_STOP_SECONDS = 15
_ROLL_CALL_SECONDS = 3  # the wait for the other ranks after a lost peer, which will never answer
_STORE_SECONDS = 10  # after which the store counts as frozen
_stopping = threading.Lock()


def _job_store() -> dist.Store | None:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    if is_under_torchrun():  # its store is there even before the process group
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store: dist.Store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=_STOP_SECONDS))
    elif dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
    else:
        return None
    return dist.PrefixStore(f"megatron_npu/failure/{attempt_name()}", store)


def _wait_for_the_others(store: dist.Store, seconds: float) -> None:
    """torchrun kills the other ranks when one exits, so wait until each has printed its message."""

    def count_in() -> None:
        stopped = store.add("stopped", 1)
        while stopped < int(os.environ["WORLD_SIZE"]):
            time.sleep(0.05)
            stopped = store.add("stopped", 0)

    with contextlib.suppress(RuntimeError):
        ask_store(count_in, seconds)


def _give_up(store: dist.Store | None, message: object) -> NoReturn:
    """After a lost peer or a timeout, each rank prints its own message, since each waited for something else."""
    _stopping.acquire()
    print_error(message)
    if store is not None:
        with contextlib.suppress(RuntimeError):
            ask_store(lambda: store.compare_set("gave up", "", watchdog.this_rank()), _STORE_SECONDS)
            _wait_for_the_others(store, _ROLL_CALL_SECONDS)
    watchdog.end_process()


def _stop(store: dist.Store, message: str) -> NoReturn:
    _stopping.acquire()  # never released: the watcher and the main thread may both get here
    console = socket.gethostname() if is_under_torchrun() else os.environ["RANK"]

    def post() -> None:
        first = store.compare_set("message", "", message).decode()
        if store.add(f"printed/{console}", 1) == 1:
            print_error(first)

    try:
        ask_store(post, _STORE_SECONDS)
        _wait_for_the_others(store, _STOP_SECONDS)
    except RuntimeError:  # the store has gone, or frozen, with its process
        print_error(message)
    watchdog.end_process(status=USER_ERROR_STATUS)


def _posted(store: dist.Store, key: str = "message") -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def _store_and_message() -> tuple[dist.Store | None, str | None]:
    store = _job_store()
    return store, None if store is None else _posted(store)


@contextlib.contextmanager
def watching_other_ranks() -> Iterator[None]:
    """While this is open, another rank's posted failure stops this one too. Needs the process group."""
    store, done = ask_store(_job_store, timeout_seconds()), threading.Event()

    def watch(store: dist.Store) -> None:
        with contextlib.suppress(RuntimeError):
            while not done.wait(_POLL_SECONDS):
                if message := _posted(store):
                    _stop(store, message)
                if first := _posted(store, "gave up"):
                    awaited = watchdog.waiting_for()
                    state = f"It was waiting for {awaited}" if awaited else "It was in none of our transfers"
                    _give_up(store, f"{watchdog.this_rank()} stops, since {first} gave up. {state}")

    watcher = threading.Thread(target=watch, args=[store], name="failure-watcher", daemon=True)
    if store is not None:
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if store is not None:
            watcher.join(_ROLL_CALL_SECONDS)  # a frozen store never answers it
            if _stopping.locked():  # it is about to end the process, with the right status
                watcher.join()


@contextlib.contextmanager
def stopping_all_ranks() -> Iterator[None]:
    """Turn a UserError on any rank into a message and exit status 2 on all."""
    try:
        with explaining_lack_of_memory():
            yield
    except UserError as error:
        store = posted = None
        with contextlib.suppress(RuntimeError):
            store, posted = ask_store(_store_and_message, _STORE_SECONDS)
        if isinstance(error, CommunicationError) and not posted:
            _give_up(store, error)
        if store is None:
            print_error(error)
            sys.exit(USER_ERROR_STATUS)
        _stop(store, str(error))
