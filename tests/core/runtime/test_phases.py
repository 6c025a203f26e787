"""The recorder, on a made-up accelerator that runs behind its host."""

import threading
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatron_npu.core import device
from megatron_npu.core.runtime import phases


class Accelerator:
    """Work is queued by adding to `queued`, and is done only once `done` has caught up. Both are in seconds."""

    def __init__(self):
        self.queued = self.done = self.events = self.syncs = 0

    def current_stream(self):
        return "the stream that trains"

    def synchronize(self):
        self.done, self.syncs = self.queued, self.syncs + 1

    def Event(self, enable_timing):
        self.events += 1
        event = types.SimpleNamespace(query=lambda: event.at <= self.done)

        def record(stream):
            assert enable_timing and stream == self.current_stream()
            event.at = self.queued

        def elapsed_time(end):
            assert event.query() and end.query(), "reading an event that has not passed"
            return 1000 * (end.at - event.at)

        event.record, event.elapsed_time = record, elapsed_time
        return event

    def work(self, name, seconds):
        with phases.phase(name):
            self.queued += seconds


@pytest.fixture
def card(monkeypatch):
    card = Accelerator()
    monkeypatch.setattr(device, "_runtime", lambda: card)
    monkeypatch.setattr(device, "is_accelerator", lambda: True)
    return card


def spent(totals):
    return {"/".join(path): seconds for path, seconds in totals.items() if seconds}


def test_each_moment_counts_once_and_only_the_report_waits(card):
    with phases.recording(kept_steps=2) as recorder:
        for number in range(1, 101):
            with phases.step(), phases.phase("forward"):
                card.work("data", number)
                card.queued += 2
                phases.count("rows", number)
            card.queued += 50  # between steps
            phases.count("rows", 1000)
        assert card.syncs == 0
        assert spent(recorder.take_totals()) == {"step/forward/data": 5050, "step/forward": 200}
        assert [(spent(step.seconds), step.work) for step in recorder.steps] == [
            ({"step/forward/data": number, "step/forward": 2}, {"rows": number}) for number in (99, 100)
        ]
        assert spent(recorder.take_totals()) == {}


def test_nothing_is_recorded_by_default_or_after_an_error(card):
    with pytest.raises(ZeroDivisionError), phases.recording(1), phases.step():
        raise ZeroDivisionError
    card.events = 0
    with phases.step(), phases.transfer("tp", 0, ""):
        card.work("forward", 1)
    assert card.events == 0 and not phases.is_recording()


@pytest.mark.parametrize(("lag", "most_events"), [(10, 300), (10**9, 8200)])
def test_a_long_interval_keeps_few_events_and_loses_no_time(card, lag, most_events):
    with phases.recording(1) as recorder:
        with phases.step():
            for _ in range(10000):
                card.work("forward", 1)
                card.done = card.queued - lag
        assert card.events < most_events and card.syncs == 0
        totals = spent(recorder.take_totals())
    assert sum(totals.values()) == 10000 and (lag > 10 or totals == {"step/forward": 10000})


def test_recompute_in_autograds_thread_is_backward_and_other_threads_are_left_out(card):
    def layer(x):
        card.work("wait", 1)
        return x.sin()

    def in_a_thread(function, *args):
        (thread := threading.Thread(target=function, args=args)).start()
        thread.join()

    with phases.recording(1) as recorder:
        with phases.phase("forward"):
            output = checkpoint(layer, torch.ones((), requires_grad=True), use_reentrant=False)
            in_a_thread(card.work, "a writer's phase", 10)
        with phases.phase("backward"):
            in_a_thread(output.backward)
        assert spent(recorder.take_totals()) == {"forward/wait": 1, "forward": 10, "backward/wait": 1}
