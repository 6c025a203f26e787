"""Runs a function on local gloo ranks, forked so that none imports torch again. A hang becomes an error."""

import contextlib
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.errors import CommunicationError, UserError
from megatron_npu.tools.plan.script import rank_variables

Result = TypeVar("Result")
_WAIT_FOR_CAUSE_SECONDS = 2


class RankFailure(Exception):
    """A rank raised, died or hung."""


def _yield_on_waking() -> None:
    """gloo's threads spin on locks. With more ranks than cores, one that wakes must not displace the lock's holder."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux has this
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(work: Callable[[], Any], rank: int, ranks: int, store: str, seconds: float, pipe: Any) -> None:
    os.dup2(sys.__stderr__.fileno() if sys.__stderr__ else 2, 1)  # what a rank prints is no part of the report
    gc.freeze()  # or a collection would walk, and so copy, all that the parent has imported
    torch.set_num_threads(1)  # also, a forked child must not use its parent's pool of threads
    _yield_on_waking()
    os.environ.update(rank_variables(rank, ranks))
    try:
        device.set_device(rank)
        dist.init_process_group(
            device.distributed_backend(), f"file://{store}", timedelta(seconds=seconds), ranks, rank
        )
        pipe.send((True, work()))
    except UserError as error:
        pipe.send((False, error))
    except BaseException:
        pipe.send((False, RankFailure(f"rank {rank} raised:\n{traceback.format_exc()}")))
    # Exiting would break the transfers that other ranks still have under way, so wait for the parent to kill this one.
    multiprocessing.connection.wait([cast(Any, multiprocessing.parent_process()).sentinel], seconds)


def _collect(pipes: list[Any], seconds: float) -> list[Any]:
    deadline, results, lost = time.monotonic() + seconds, {}, None
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            hung = ", ".join(str(pipes.index(pipe)) for pipe in waiting)
            raise lost or RankFailure(f"ranks {hung} hung, or need more than {seconds:g} s; see --timeout-seconds")
        pipe = cast(Any, ready[0])
        try:
            has_succeeded, results[pipe] = pipe.recv()
        except (EOFError, ConnectionError):
            raise RankFailure(f"rank {pipes.index(pipe)} died") from None
        if isinstance(results[pipe], CommunicationError):  # wait a little for the rank that has the cause
            lost, deadline = (
                lost or RankFailure(results[pipe]),
                min(deadline, time.monotonic() + _WAIT_FOR_CAUSE_SECONDS),
            )
        elif not has_succeeded:
            raise results[pipe]
    if lost:
        raise lost
    return [results[pipe] for pipe in pipes]


def run_forked(ranks: int, work: Callable[[], Result], seconds: float) -> list[Result]:
    """Each rank's result. This process must be in no process group, and must not have used an accelerator."""
    importlib.import_module("torch._dynamo")  # which some ops import at their first call, in every rank
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, rank, ranks, f"{folder}/store", seconds, theirs))
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            return _collect(pipes, seconds)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
