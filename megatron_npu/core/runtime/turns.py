"""Runs a forward pass and a backward pass as coroutines, so that each computes during the other's all-to-all.

Both are ordinary code with their own autograd graphs. The forward pass stays on the calling thread. The backward pass
gets a second thread only to have its own stack, and the two never run at the same time. Control switches only in
`hand_over`, and a *turn* is the time between two switches. Every rank therefore starts its kernels and collectives in
the same order, whatever the timing.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch

from megatron_npu.core import device

Direction = Literal["forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Side:
    """One pass of a pair.

    `context` sets the process-wide state that differs between the two passes, such as the virtual pipeline rank. It is
    entered on the calling thread for each of the pass's turns. `spare_work` runs the work that the pass has deferred.
    """

    run: Callable[[], None]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    spare_work: Callable[[], None] = lambda: None


class _Abandoned(BaseException):
    """Unwinds a backward pass whose forward pass has failed."""


@functools.cache
def _second_thread(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for the life of the process, because the vendors' libraries keep handles and kernel plans by thread."""
    return concurrent.futures.ThreadPoolExecutor(1, "paired-backward")


class _Pair:
    def __init__(self, forward: Side, backward: Side) -> None:
        self.threads: dict[Direction, int] = {"forward": threading.get_ident()}
        self._forward, self._backward = forward, backward
        self._forward_context = contextlib.ExitStack()
        self._changed = threading.Condition()
        self._turn: Direction = "forward"
        self._is_backward_done = self._is_abandoned = False
        self._error: BaseException | None = None

    def _give_turn(self, direction: Direction) -> None:
        with self._changed:
            self._turn = direction
            self._changed.notify()

    def _run_backward(self, place: contextlib.AbstractContextManager[Any], modes: tuple[list[Any], list[Any]]) -> None:
        self.threads["backward"] = threading.get_ident()
        try:
            self._await_backward_turn()
            # Otherwise the pass would pause on autograd's own thread for the device, which the forward pass may need.
            with place, torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as stack:
                for mode in modes[0]:
                    _push_mode(mode)
                    stack.callback(_pop_mode)
                for mode in modes[1]:
                    _python_dispatch._push_mode(mode)
                    stack.callback(_python_dispatch._pop_mode, getattr(mode, "_mode_key", None))
                self._backward.run()
        except BaseException as error:
            self._error = error
        finally:
            self._is_backward_done = True
            self._give_turn("forward")

    def _await_backward_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == "backward" or self._is_abandoned)
        if self._is_abandoned:
            raise _Abandoned

    def _backward_turn(self) -> None:
        # The cache is shared, and a weight that the forward pass cast without grad would give a recompute none.
        torch.clear_autocast_cache()
        with self._backward.context():
            try:
                self._give_turn("backward")
                with self._changed:
                    self._changed.wait_for(lambda: self._turn == "forward")
            except BaseException:  # Ctrl-C. Outside its context the pass would reduce gradients too early.
                self._stop_backward()
                raise
        if self._error is not None:
            raise self._error

    def _stop_backward(self) -> None:
        """Makes the backward pass unwind at its next `hand_over`, even if a second Ctrl-C interrupts the wait here."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_backward_done)

    def hand_over(self, direction: Direction, is_long_wait: bool) -> None:
        if is_long_wait:
            (self._forward if direction == "forward" else self._backward).spare_work()
        if direction == "backward":
            self._give_turn("forward")
            self._await_backward_turn()
        elif not self._is_backward_done:
            self._forward_context.close()
            self._backward_turn()
            self._forward_context.enter_context(self._forward.context())

    def run(self) -> None:
        modes = _get_current_function_mode_stack(), _python_dispatch._get_current_dispatch_mode_stack()
        _second_thread(os.getpid()).submit(self._run_backward, device.as_on_this_thread(), modes)
        try:
            self._backward_turn()  # up to its first transfer, which the forward pass's attention then hides
            with self._forward_context:
                self._forward_context.enter_context(self._forward.context())
                self._forward.run()
            while not self._is_backward_done:
                self._backward_turn()
            if self._error is not None:  # a step function has caught it
                raise self._error
        finally:
            self._stop_backward()
            self._error = None


_pair: _Pair | None = None


def run_in_turns(forward: Side, backward: Side) -> None:
    """Neither pass may need the other's result. An error in either ends both, and is raised here."""
    global _pair
    if _pair is not None:
        raise RuntimeError("a paired pass cannot run a pair of its own; turn off moe_fb_overlap for the inner model")
    _pair = _Pair(forward, backward)
    try:
        _pair.run()
    finally:
        _pair = None


def is_paired(direction: Direction) -> bool:
    """Whether this thread runs a pair's pass of that direction."""
    return _pair is not None and _pair.threads.get(direction) == threading.get_ident()


def hand_over(direction: Direction, is_long_wait: bool = False) -> None:
    """Lets the other pass of a pair run until its own next `hand_over`. Outside a pair this does nothing.

    Call it between starting a transfer and waiting for it, equally often on all ranks. `direction` is that of the
    calling code. Forward code that is being recomputed in a backward pass does not switch, so that its random state is
    not disturbed. Pass `is_long_wait` if the other pass's turn may be too short to hide the transfer: this pass's
    deferred work then runs first.
    """
    if _pair is not None and is_paired(direction):
        _pair.hand_over(direction, is_long_wait)
