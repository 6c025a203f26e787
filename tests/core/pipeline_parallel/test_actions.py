"""Properties of the action lists. No process is started."""

from collections import Counter, defaultdict
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from docs import draw_schedules
from megatron_npu.core.pipeline_parallel.actions import Post, Wait, actions_of
from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import (
    Durations,
    Pair,
    Pass,
    Schedule,
    WeightPass,
    get_schedule_table,
    passes_of,
)
from megatron_npu.errors import ConfigError


@st.composite
def schedules(draw):
    ranks, chunks = draw(st.integers(2, 16)), draw(st.integers(1, 4))
    switches = [draw(st.booleans()) for _ in ("forward_only", "variable_shapes", "paired")]
    if draw(st.booleans()):
        return DualPipeV(ranks, draw(st.integers(1, 3 * ranks)), 2, None, *switches, draw(st.booleans()))
    group = draw(st.integers(ranks, 2 * ranks)) if chunks > 1 else None
    counts = [m for m in range(1, 65) if group is None or (m >= group and not 0 < m % group < ranks)]
    return Schedule(ranks, draw(st.sampled_from(counts)), chunks, group, *switches)


def lists_of(schedule):
    return [actions_of(schedule, rank) for rank in range(schedule.ranks)]


def posted(actions):
    return [transfer for action in actions if isinstance(action, Post) for transfer in action.transfers]


@settings(max_examples=40)
@given(schedules())
@example(Schedule(16, 64, 4))
@example(Schedule(2, 4, 2, variable_shapes=True))
@example(Schedule(16, 1))
@example(DualPipeV(2, 5, variable_shapes=True, paired=True))
def test_sends_meet_receives_in_order_and_nothing_deadlocks_even_if_every_transfer_blocks(schedule):
    lists, links = lists_of(schedule), defaultdict(lambda: {True: [], False: []})
    rank_of = schedule.placement.rank_of
    for rank, actions in enumerate(lists):
        for transfer in posted(actions):
            sender, receiver = (rank_of(step.stage) for step in (transfer.source, transfer.target))
            assert rank == (sender if transfer.is_send else receiver)
            links[sender, receiver][transfer.is_send].append(transfer[1:])
    assert all(ends[True] == ends[False] for ends in links.values())
    directions = 1 if schedule.forward_only else 2
    boundaries = schedule.ranks * schedule.chunks - 1 - isinstance(schedule, DualPipeV)
    assert sum(len(ends[True]) for ends in links.values()) == directions * schedule.microbatches * boundaries

    # Each rank stands at one transfer until its peer stands at the other end of it.
    queues, met = [posted(actions)[::-1] for actions in lists], True
    while met:
        met = False
        for queue in queues:
            if queue and queue[-1].is_send:
                other = queues[rank_of(queue[-1].target.stage)]
                if other and other[-1] == queue[-1]._replace(is_send=False):
                    met = bool(queue.pop() and other.pop())
    assert not any(queues)


@given(schedules())
def test_each_pass_runs_once_after_its_input_and_before_its_send(schedule):
    for rank, actions in enumerate(lists_of(schedule)):
        done, flying, arrived, deferred, split = set(), set(), set(), set(), schedule.split_passes(rank)
        for action in actions:
            for step in passes_of(action):
                source = schedule.neighbour(step, -1)
                assert step not in done and (step in arrived or source is None or source in done)
                if step.direction == "backward":  # which may overwrite what the forward pass sent
                    forward = step._replace(direction="forward")
                    assert forward in done and all(transfer.source != forward for transfer in flying)
                    deferred |= {step} if step in split or isinstance(action, Pair) else set()
            done.update(passes_of(action))
            if isinstance(action, WeightPass):
                deferred.remove(action.backward)
            for transfer in action.transfers if isinstance(action, Post) else ():
                assert transfer.source in done or not transfer.is_send
                flying.add(transfer)
            for transfer in action.transfers if isinstance(action, Wait) else ():
                flying.remove(transfer)
                arrived.add(transfer.target)
        assert not flying and not deferred
        passes = schedule.microbatches * (1 if schedule.forward_only else 2)
        assert Counter(step.stage for step in done) == dict.fromkeys(schedule.placement.stages_of(rank), passes)


def duration(schedule, costs):
    """Of the lists themselves: a wait, and the post of a header's receive, last until the other end has posted."""
    queues, clocks, times = [], [0] * schedule.ranks, {}
    split = set().union(*map(schedule.split_passes, range(schedule.ranks)))

    def time_of(step):
        if isinstance(step, WeightPass):  # what a pair leaves counts in the pair's time
            return costs.weights * (step.backward in split)
        if isinstance(step, Pair):
            return time_of(step.forward) + time_of(step.backward) - costs.saved
        return costs.forward if step.direction == "forward" else costs.inputs + costs.weights * (step not in split)

    for actions in lists_of(schedule):
        steps = [[(type(a), t) for t in a.transfers] if isinstance(a, Post | Wait) else [(Pass, a)] for a in actions]
        queues.append([step for group in steps for step in group][::-1])
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                kind, item = queue[-1]
                if kind is Pass:
                    clocks[rank] += time_of(item)
                else:
                    times.setdefault(item, clocks[rank])
                    if kind is Wait or (item.has_header and not item.is_send):
                        if (other := times.get(item._replace(is_send=not item.is_send))) is None:
                            break
                        clocks[rank] = max(clocks[rank], other)
                queue.pop()
        assert sum(map(len, queues)) < left, "deadlock"
    return max(clocks)


@settings(max_examples=20)
@given(st.integers(2, 16), st.integers(1, 4), st.integers(1, 32), st.sampled_from([(1, 2), (1, 1), (2, 5), (1, 3)]))
@example(16, 4, 4, (1, 2))
def test_the_bubble_follows_the_formula(ranks, chunks, rounds, costs):
    count = ranks * min(rounds, 64 // ranks)
    work = count * chunks * sum(costs)
    total = duration(Schedule(ranks, count, chunks), Durations(*costs, 0))
    assert Fraction(total - work, work) == Fraction(ranks - 1, chunks * count)


@pytest.mark.parametrize(("ranks", "chunks"), [(1, 1), (2, 2), (4, 3), (8, 2)])
def test_pairs_cost_one_more_warm_up_pass_and_no_time(ranks, chunks):
    plain, paired = (Schedule(ranks, 16, chunks, paired=wish) for wish in (False, True))
    assert duration(paired, Durations()) == duration(plain, Durations())
    for rank in range(ranks):
        assert sum(isinstance(step, Pair) for step in paired.steps(rank)) == 16 * chunks - plain.warm_up(rank) - 1


def test_plain_1f1b_pairs_nothing():
    assert lists_of(Schedule(4, 8, paired=True)) == lists_of(Schedule(4, 8))


@pytest.mark.parametrize(("ranks", "chunks"), [(2, 1), (4, 1), (2, 2), (4, 3)])
def test_a_header_for_each_micro_batch_adds_no_bubble(ranks, chunks):
    schedule = Schedule(ranks, 12, chunks, variable_shapes=True)
    assert duration(schedule, Durations()) == 3 * (12 * chunks + ranks - 1)


def spelt(schedule, rank):
    steps = (action for action in actions_of(schedule, rank) if isinstance(action, Pass))
    return " ".join(f"{s.direction[0].upper()}{s.microbatch}{'ab'[s.stage // schedule.ranks]}" for s in steps)


def test_the_orders_are_megatrons():
    assert spelt(Schedule(2, 4), 0).replace("a", "") == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert spelt(Schedule(2, 4, 2), 0) == "F0a F1a F0b F1b F2a B0b F3a B1b F2b B0a F3b B1a B2b B3b B2a B3a"
    assert get_schedule_table(3, 2, 2) == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]


def test_receives_are_posted_ahead_of_an_earlier_pass():
    actions = actions_of(Schedule(2, 8), 1)
    post = next(i for i, action in enumerate(actions) if Pass("forward", 1, 4) in [t.target for t in posted([action])])
    assert post < actions.index(Pass("backward", 1, 3))


@pytest.mark.parametrize("arguments", [(4, 2, 2), (2, 5, 2), (4, 8, 2, 2), (2, 0)])
def test_what_cannot_be_scheduled_is_refused(arguments):
    with pytest.raises(ConfigError, match=r"micro-?batch"):
        Schedule(*arguments)


@pytest.mark.parametrize("name", draw_schedules.PICTURES)
def test_the_pictures_in_the_docs_are_current(name):
    stored = Path(draw_schedules.__file__).parent / "images" / name
    assert stored.read_text() == draw_schedules.picture(draw_schedules.PICTURES[name])
