"""Writes a checkpoint in a background thread, and finalises it collectively in the caller's thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from megatron_npu.core.dist_checkpointing import ranks

_ACTION = "finish an asynchronous save"


class AsyncRequest(NamedTuple):
    """`async_fn` must make no collective call. `finalize_fns` run in order, once it has succeeded on every rank."""

    async_fn: Callable[..., Any] | None
    async_fn_args: tuple[Any, ...]
    finalize_fns: list[Callable[[], Any]]
    async_fn_kwargs: dict[str, Any] | None = None
    is_frozen: bool = False

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        """For a save, `fn` runs once the checkpoint is complete, and never after a failure."""
        if self.is_frozen:
            raise RuntimeError("A frozen AsyncRequest takes no more finalize functions")
        self.finalize_fns.append(fn)

    def freeze(self) -> "AsyncRequest":
        return self._replace(finalize_fns=list(self.finalize_fns), is_frozen=True)

    def execute_sync(self) -> None:
        """Do the whole request now. All ranks must call it."""
        with ranks.together(_ACTION):
            self._run()
        self._finalize()

    def _run(self) -> None:
        if self.async_fn is not None:
            self.async_fn(*self.async_fn_args, **(self.async_fn_kwargs or {}))

    def _finalize(self) -> None:
        for finalize in self.finalize_fns:
            finalize()


class AsyncCallsQueue:
    """Runs requests one after another. Every rank must make the same calls.

    `persistent` changes nothing: the one worker is a thread, which costs nothing to start.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._worker: ThreadPoolExecutor | None = None
        self._calls: deque[tuple[int, AsyncRequest, Future[None]]] = deque()
        self.call_idx = -1

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Start the request, and return its number."""
        self._worker = self._worker or ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.call_idx += 1
        self._calls.append((self.call_idx, async_request, self._worker.submit(async_request._run)))
        return self.call_idx

    def maybe_finalize_async_calls(self, blocking: bool = False) -> list[int]:
        """Finalise the requests that every rank has finished, or with `blocking` all, and return their numbers.

        A request that failed on any rank raises on all of them, and leaves the queue.
        """
        finalized = []
        while self._calls:
            number, request, outcome = self._calls[0]
            if blocking:
                wait([outcome])
            elif not ranks.holds_on_all(outcome.done(), "they have written their part of a checkpoint"):
                break
            self._calls.popleft()
            with ranks.together(_ACTION):
                outcome.result()
            request._finalize()
            finalized.append(number)
        return finalized

    def get_num_unfinalized_calls(self) -> int:
        return len(self._calls)

    def close(self) -> None:
        """Finalise every request, and end the thread."""
        self.maybe_finalize_async_calls(blocking=True)
        if self._worker is not None:
            self._worker.shutdown()
            self._worker = None
