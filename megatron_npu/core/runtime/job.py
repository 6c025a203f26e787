"""Joining the job's other ranks, also after torchrun has restarted them.

torchrun's store outlives a restart, and the new ranks would find the dead ranks' addresses in it. torchrun's restart
count cannot identify an attempt, because each node keeps its own count. So the ranks first agree on an attempt number,
and prefix their keys with it.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives, hccl, watchdog
from megatron_npu.errors import CommunicationError

T = TypeVar("T")

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 20  # lets torch's own timeout raise first
_agreed: str | None = None


def is_under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def attempt_name() -> str:
    """The attempt that the ranks have agreed on, or this node's restart count until they have."""
    return _agreed or f"restart {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> int:
    """Each rank posts a request under a number that no earlier attempt has used; rank 0 answers with a new attempt."""
    store.set_timeout(timeout)
    if rank > 0:
        attempt = int(store.get(f"answer/{store.add('requests', 1)}"))
        store.add(f"joined/{attempt}", 1)
        return attempt
    attempt, deadline = store.add("attempts", 1), time.monotonic() + timeout.total_seconds()
    answered = store.add("answered", 0)
    while (joined := store.add(f"joined/{attempt}", 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise CommunicationError(
                f"only {joined} of {world_size} ranks have started after {timeout}; read the other nodes' logs"
            )
        for request in range(answered + 1, store.add("requests", 0) + 1):
            store.set(f"answer/{request}", str(attempt))
            answered = store.add("answered", 1)
        time.sleep(_POLL_SECONDS)
    return attempt


def ask_store(question: Callable[[], T], seconds: float) -> T:
    """Runs calls to a store with a timeout. torch ignores its own timeout if the store's process is frozen."""
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="store", daemon=True).start()
    if not wait([answer], min(seconds, threading.TIMEOUT_MAX)).done:
        raise CommunicationError(
            f"{watchdog.this_rank()} has had no answer from {_the_store()} for {seconds:.0f} s. Check that node"
        )
    return answer.result()


def _the_store() -> str:
    return f"the job's store on {os.environ.get('MASTER_ADDR', 'the first node')}"


def timeout_seconds() -> float:
    """How long the job's ranks wait for each other."""
    assert dist.group.WORLD is not None
    seconds = watchdog.backend_timeout_seconds(dist.group.WORLD, collectives.carrying_device())
    return dist.default_pg_timeout.total_seconds() if math.isinf(seconds) else seconds


@contextlib.contextmanager
def rendezvous_timeout(description: str, timeout: timedelta) -> Iterator[None]:
    """Wraps calls in which ranks find each other through the store. If the store is frozen, this ends the process."""
    seconds = timeout.total_seconds() + _GRACE_SECONDS
    message = (
        f"{watchdog.this_rank()} gave up waiting for {description} after {seconds:.0f} s. Check that {_the_store()} "
        "can be reached and that its node is alive, and read the other nodes' logs"
    )
    with watchdog.ending_after(seconds, message), collectives.naming_lost_peers(description):
        yield


def _join_attempt(backend: str, **options: Any) -> None:
    global _agreed
    timeout = options["timeout"]
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    _agreed = f"attempt {agree_on_attempt(dist.PrefixStore('megatron_npu', store), rank, world_size, timeout)}"
    store = dist.PrefixStore(f"megatron_npu/{_agreed}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, **options)


def join_job(timeout: timedelta, local_rank: int | None = None, buffer_megabytes: int | None = None) -> None:
    """Joins the job that the environment describes, or starts a job of one rank. An existing process group is kept.

    `buffer_megabytes` is HCCL's buffer for the group of all ranks.
    """
    if dist.is_initialized():
        return
    backend, options = device.distributed_backend(), dict[str, Any](timeout=timeout)
    if backend == "hccl":
        hccl.raise_timeouts(timeout)
        options["pg_options"] = device.hccl_options(buffer_megabytes)
    device.set_device(int(os.environ.get("LOCAL_RANK", local_rank or 0)))
    with rendezvous_timeout("the other ranks to start", timeout):
        if is_under_torchrun():
            _join_attempt(backend, **options)
        elif "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
            dist.init_process_group(backend, **options)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
