"""Two passes that take turns: their order, their contexts, and how an error in either ends both."""

import contextlib
import signal
import threading

import pytest
import torch

from megatron_npu.core.ops.counting import counted
from megatron_npu.core.runtime import turns
from megatron_npu.core.runtime.turns import Side, hand_over, run_in_turns


def pieces(direction, count, log, failing=None):
    def run():
        try:
            for index in range(count):
                if index:
                    hand_over(direction)
                if index == failing:
                    raise ValueError(direction)
                log.append(f"{direction[0]}{index}")
        finally:
            log.append(f"/{direction[0]}")

    return run


@pytest.mark.parametrize(
    ("forward", "backward", "order"),
    [
        (3, 3, "b0 f0 b1 f1 b2 /b f2 /f"),
        (1, 3, "b0 f0 /f b1 b2 /b"),
        (4, 2, "b0 f0 b1 /b f1 f2 f3 /f"),
        (2, 1, "b0 /b f0 f1 /f"),
    ],
)
def test_the_passes_alternate_and_the_longer_ends_alone(forward, backward, order):
    log = []
    run_in_turns(Side(pieces("forward", forward, log)), Side(pieces("backward", backward, log)))
    assert " ".join(log) == order


def test_each_turn_has_its_own_context_only():
    opened, seen = [], []

    def side(direction):
        @contextlib.contextmanager
        def context():
            opened.append(direction)
            yield
            opened.remove(direction)

        def run():
            for _ in range(3):
                seen.append(opened == [direction])
                hand_over(direction)

        return Side(run, context)

    run_in_turns(side("forward"), side("backward"))
    assert seen == [True] * 6 and not opened


@pytest.mark.parametrize(
    ("failing", "order"), [("forward", "b0 f0 b1 /f /b"), ("backward", "b0 f0 /b /f")], ids=["forward", "backward"]
)
def test_an_error_unwinds_both_and_the_next_pair_runs(failing, order):
    log = []
    with pytest.raises(ValueError, match=failing):
        run_in_turns(*(Side(pieces(each, 3, log, 1 if each == failing else None)) for each in ("forward", "backward")))
    assert " ".join(log) == order and not turns.is_paired("forward")
    run_in_turns(Side(lambda: log.append("f")), Side(lambda: log.append("b")))
    assert log[-2:] == ["b", "f"]


def test_ctrl_c_ends_the_backward_pass_inside_its_context():
    log = []

    @contextlib.contextmanager
    def context():
        try:
            yield
        finally:
            log.append("left")

    def backward():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.05)
        pieces("backward", 2, log)()

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_turns(Side(pieces("forward", 2, log)), Side(backward, context))
    finally:
        signal.signal(signal.SIGINT, outer)
    assert log == ["b0", "/b", "left"]
    run_in_turns(Side(lambda: log.append("f")), Side(lambda: log.append("b")))
    assert log[-2:] == ["b", "f"]


def test_a_step_function_cannot_swallow_the_backward_passs_error():
    def forward():
        with contextlib.suppress(ValueError):
            hand_over("forward")

    with pytest.raises(ValueError, match="backward"):
        run_in_turns(Side(forward), Side(pieces("backward", 2, [], failing=1)))


def test_a_pass_that_is_paused_inside_autograd_leaves_the_other_its_own_state():
    weight, seen = torch.ones(3, requires_grad=True), []
    middle = weight * 2
    middle.register_hook(lambda _: hand_over("backward"))

    def forward():
        seen.extend(torch.autograd.grad((weight * 5).sum(), weight))
        with torch.no_grad():
            hand_over("forward")

    with counted() as counts:
        run_in_turns(Side(forward), Side(middle.sum().backward))
    assert seen[0].tolist() == [5] * 3 and weight.grad.tolist() == [2] * 3
    assert counts.launches.count("mul") == 3  # the backward pass's is counted too


def test_forward_code_keeps_the_turn_in_a_backward_pass():
    log = []
    run_in_turns(Side(lambda: log.append("f")), Side(pieces("forward", 2, log)))
    assert log == ["f0", "f1", "/f", "f"]
