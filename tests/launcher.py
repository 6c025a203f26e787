"""Runs a function on real gloo ranks. The processes stay alive between tests, and a hang becomes a failure."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta

TIMEOUT_SECONDS = 120

# Forked from a server that has only imported torch: a parent that has run a threaded op would hang its children.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch.distributed.checkpoint", "torch._dynamo"])


class RankError(AssertionError):
    """A rank raised, died or did not answer in time."""


def _serve(rank, world_size, rendezvous, connection, environment):
    os.environ.update(environment)
    sys.path[:0] = [environment["PYTHONPATH"]] if "PYTHONPATH" in environment else []
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), MEGATRON_NPU_DEVICE="cpu")
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    timeout = timedelta(seconds=2 * TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size, rank)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        if parallel_state := sys.modules.get("megatron_npu.core.parallel_state"):
            parallel_state.destroy_model_parallel()
        connection.send_bytes(reply)


class _Pool:
    def __init__(self, world_size, environment):
        # Variables that libraries read as they are imported need an interpreter that has imported none.
        context = multiprocessing.get_context("spawn") if environment else _context
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            arguments = rank, world_size, f"{self.folder.name}/store", theirs, environment
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def _signal(self, number):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def run(self, request, timeout):
        self._signal(signal.SIGCONT)
        for connection in self.connections:
            connection.send_bytes(request)
        deadline, results = time.monotonic() + timeout, {}
        while waiting := [c for rank, c in enumerate(self.connections) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"ranks {[self.connections.index(c) for c in waiting]} hung for {timeout} s")
            for connection in ready:
                rank = self.connections.index(connection)
                try:
                    succeeded, results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    raise RankError(f"rank {rank} died") from None
                if not succeeded:
                    raise RankError(f"rank {rank} raised:\n{results[rank]}")
        # Each gloo group polls on a thread of its own, and the idle pools of a whole suite would take a core.
        self._signal(signal.SIGSTOP)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_pools = {}


def run_on_ranks(world_size, function, *args, timeout=TIMEOUT_SECONDS, environment=None, **kwargs):
    """Call a module-level function on every rank of a gloo world, and return each rank's result."""
    if (key := (world_size, *(environment or {}).items())) not in _pools:
        _pools[key] = _Pool(world_size, environment or {})
    try:
        return _pools[key].run(pickle.dumps((function, args, kwargs)), timeout)
    except BaseException:
        # The other ranks may be stuck in a collective, so the next test gets new ones.
        _pools.pop(key).close()
        raise


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()
