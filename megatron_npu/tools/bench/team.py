"""Runs one side of a benchmark in processes of its own, so that its memory is its own and sides can alternate."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.errors import UserError
from megatron_npu.training.initialize import initialize_distributed


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _serve(pipe: Any, environment: dict[str, str], threads: int, build: Callable[[], Any]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    try:
        initialize_distributed()
        subject = build()
        while True:
            method, args = pipe.recv()
            dist.barrier()
            device.synchronize()
            start = time.perf_counter()
            result = method(subject, *args) if callable(method) else getattr(subject, method)(*args)
            device.synchronize()
            pipe.send((time.perf_counter() - start, device.peak_memory_bytes(), result))
    except EOFError:
        pass
    except UserError as error:
        pipe.send(error)
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        pipe.send(RuntimeError(f"{traceback.format_exc()}\n{summary}"))


def last_line(failure: RuntimeError) -> str:
    """The one-line summary that ends a team's failure."""
    return str(failure).rpartition("\n")[2]


def _reset_peak_memory(subject: Any) -> None:
    device.reset_peak_memory()


class Team(contextlib.AbstractContextManager["Team"]):
    """`ranks` processes that each hold the object that `build` makes, and call its methods together."""

    def __init__(self, ranks: int, build: Callable[[], Any], threads: int | None = None) -> None:
        # Bound but not listening: the first rank can still take the port, and nobody else is given it meanwhile.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        self.threads = threads or max(available_cores() // ranks, 1)
        self.peak_bytes, self._processes = 0, []
        self.results: list[Any] = []
        self._pipes: list[Any] = []
        context = multiprocessing.get_context("spawn")
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            environment = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            self._processes.append(context.Process(target=_serve, args=(theirs, environment, self.threads, build)))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def time(self, method: str | Callable[..., Any] = "step", *args: Any) -> float:
        """Seconds until the slowest rank is done. The ranks' return values are then in `results`.

        `method` is a name, or a function that takes the object. A rank's failure is raised as a RuntimeError.
        """
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # a rank that has ended has left its reason in the pipe
                pipe.send((method, args))
        replies: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            pipe = cast(Any, multiprocessing.connection.wait(waiting)[0])
            replies[pipe] = self._reply(pipe)
            if isinstance(replies[pipe], Exception):
                raise replies[pipe]
        seconds, peaks, results = zip(*(replies[pipe] for pipe in self._pipes), strict=True)
        self.peak_bytes, self.results = max(peaks), list(results)
        return max(seconds)

    def _reply(self, pipe: Any) -> Any:
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes[self._pipes.index(pipe)]
            process.join(10)
            raise RuntimeError(f"a process of the benchmark ended with status {process.exitcode}") from None

    def warm_up(self) -> None:
        """Runs one step and resets the peak memory, to exclude building, compiling and autotuning."""
        self.time()
        self.time(_reset_peak_memory)

    def __exit__(self, *exception: object) -> None:
        for pipe in self._pipes:
            pipe.close()  # an idle rank then leaves by itself
        for process in self._processes:
            process.join(0 if exception[0] else 10)
            process.kill()
            process.join()
        self._port.close()
