"""Joining the job's other ranks, also after torchrun has restarted them.

torchrun's store outlives a restart, and new ranks would find the dead ones' addresses in it. Its count of restarts
does not tell attempts apart, since each node keeps its own. So the ranks agree on a number first.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.errors import CommunicationError

_POLL_SECONDS = 0.01
_agreed: str | None = None


def is_under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def attempt_name() -> str:
    """The same on all ranks once they have agreed, and this node's count until then."""
    return _agreed or f"restart {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> int:
    """Each rank draws a ticket that no earlier attempt has had, and rank 0 answers it with a new number."""
    store.set_timeout(timeout)
    if rank > 0:
        attempt = int(store.get(f"answer/{store.add('tickets', 1)}"))
        store.add(f"joined/{attempt}", 1)
        return attempt
    attempt, deadline = store.add("attempts", 1), time.monotonic() + timeout.total_seconds()
    answered = store.add("answered", 0)
    while (joined := store.add(f"joined/{attempt}", 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise CommunicationError(
                f"only {joined} of {world_size} ranks have started after {timeout}; read the other nodes' logs"
            )
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer/{ticket}", str(attempt))
            answered = store.add("answered", 1)
        time.sleep(_POLL_SECONDS)
    return attempt


def _join_attempt(backend: str, timeout: timedelta) -> None:
    global _agreed
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    _agreed = f"attempt {agree_on_attempt(dist.PrefixStore('megatron_npu', store), rank, world_size, timeout)}"
    store = dist.PrefixStore(f"megatron_npu/{_agreed}", store)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)


def join_job(timeout: timedelta, local_rank: int | None = None) -> None:
    """Join the job that the environment describes, or be one of one rank. Keeps a process group that already exists."""
    if dist.is_initialized():
        return
    device.set_device(int(os.environ.get("LOCAL_RANK", local_rank or 0)))
    backend = device.distributed_backend()
    if is_under_torchrun():
        _join_attempt(backend, timeout)
    elif "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
