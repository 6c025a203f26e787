"""Runs long work on one rank of each node, while the other ranks wait without a timeout."""

import concurrent.futures
import os
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.training.data.preprocessing.corpus import exiting_on_sigterm

_POLL_SECONDS = 0.5
_DONE, _BUSY, _FAILED = range(3)  # all ranks act on the highest


def run_on_node_leaders(work: Callable[[threading.Event], None], on_each_node: bool) -> None:
    """Run `work` on rank 0, and then on one rank of each other node. Every rank must call it.

    With `on_each_node`, all nodes start together. `work` gets an event that is set when it should stop.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        with exiting_on_sigterm():
            work(threading.Event())
    else:
        leads_node = os.environ.get("LOCAL_RANK") == "0"
        is_first = dist.get_rank() == 0 or (on_each_node and leads_node)
        for has_turn in (is_first, leads_node and not is_first):
            _while_all_wait(work if has_turn else lambda stop: None)


def _while_all_wait(work: Callable[[threading.Event], None]) -> None:
    """Runs `work` in a thread while the ranks all-reduce a status: no wait times out, yet a dead rank is noticed."""
    stop = threading.Event()
    with exiting_on_sigterm(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        task, is_busy = pool.submit(work, stop), True
        try:
            while is_busy:
                concurrent.futures.wait([task], _POLL_SECONDS)
                state = _BUSY if not task.done() else _FAILED if task.exception() else _DONE
                states = device.to_device(torch.tensor([state], dtype=torch.int32))
                worst = collectives.all_reduce(states, collectives.world(), dist.ReduceOp.MAX, "the raw data's tokens")
                is_busy = worst.wait().item() == _BUSY
            with fail_together():
                if task.done():  # or else another rank has failed
                    task.result()
        finally:
            stop.set()
