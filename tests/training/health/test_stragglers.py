"""Judging the timings that `delays.py` has recorded from real runs, and made-up ones of large jobs."""

import dataclasses
import re

import numpy as np
import pytest

from megatron_npu.training.health.stragglers import ACCELERATOR, BULK_GROUPS, CPU, TIMES, WORK, Stage, Timings, judge
from megatron_npu.training.metrics.work import BATCH_WORK
from tests.training.health.delays import CASES, recorded


def named(timings, tolerance=CPU):
    """As a reader of the log would find them."""
    messages = [event.message for event in judge(timings, tolerance) if "slow" in event.message]
    return [(re.findall(r"rank (\d+)", text), re.findall("compute|data|link", text)) for text in messages]


def changed(timings, **figures):
    return dataclasses.replace(timings, figures=timings.figures | figures)


@pytest.mark.parametrize("name", CASES)
def test_a_planted_delay_is_named_with_its_cause_and_nothing_else_is(name):
    case, timings = CASES[name], recorded(name)
    for steps in (slice(None), slice(3), slice(-2, None)):
        part = changed(timings, **{key: values[:, steps] for key, values in timings.figures.items()})
        assert named(part) == ([([str(case.rank)], [case.cause])] if case.cause else [])
    if case.cause:
        (event,) = (event for event in judge(timings, CPU) if event.kind == "straggler")
        host = timings.hosts[case.rank]
        assert host in event.message and event.details == {"cause": case.cause, "ranks": [case.rank], "hosts": [host]}


def test_busy_experts_are_told_of():
    ((kind, message, details),) = map(dataclasses.astuple, judge(recorded("ep/busy"), CPU))
    assert (kind, details["ranks"]) == ("busy-experts", [2]) and "rank 2 on host-c has busy experts" in message


def test_it_is_their_work_that_clears_busy_ranks():
    even = np.ones_like(recorded("ep/busy").figures["step"])
    assert named(changed(recorded("ep/busy"), **{"expert rows": even})) == [(["2"], ["compute"])]
    assert named(changed(recorded("fsdp/long-records"), **dict.fromkeys(BATCH_WORK, even))) == [(["1"], ["compute"])]
    for name, rank in (("pp4/large-vocabulary", "3"), ("pp4/uneven-layers", "1")):
        alike = dataclasses.replace(recorded(name), stages=[Stage(index, [1]) for index in range(4)])
        assert named(alike) == [([rank], ["compute"])]


@pytest.mark.parametrize("part", ["forward", "data", "start"])
def test_one_pause_names_nobody(part):
    timings = recorded("dp/none")
    timings.figures[part][2, 3] += 5
    assert named(timings) == []


def test_loader_processes_that_deliver_in_bursts_are_named():
    timings = recorded("dp/none")
    timings.figures["data"][1, ::2] += 0.5
    assert named(timings) == [(["1"], ["data"])]


def large_job(seed):
    """1,024 ranks in 4 stages of unequal work, with TP 8 and a noise of 2%."""
    draw, ranks = np.random.default_rng(seed), np.arange(1024)
    seconds = {"step": 5, "data": 0.001, "forward": 1, "backward": 2, "optimizer": 0.1, "tp": 0.4, "dp-cp": 0.3}
    figures = {name: seconds.get(name, 0) * draw.normal(1, 0.02, (1024, 3)) for name in (*TIMES, *WORK)}
    figures["forward"][768:] *= 1.5
    groups = dict.fromkeys(BULK_GROUPS, np.full(1024, -1)) | {
        "tp": ranks // 8 * 8,
        "dp-cp": ranks // 256 * 256 + ranks % 8,
    }
    return Timings(figures, groups, [f"node{rank // 8}" for rank in ranks], [Stage(rank // 256, [1]) for rank in ranks])


@pytest.mark.parametrize("seed", range(3))
def test_a_card_that_is_a_fifth_slower_is_found_among_a_thousand(seed):
    timings, rank = large_job(seed), 300 * seed + 7
    assert judge(timings, ACCELERATOR) == []
    for part in ("forward", "backward"):
        timings.figures[part][rank] *= 1.2
    assert named(timings, ACCELERATOR) == [([str(rank)], ["compute"])]


def test_a_slow_group_is_named_and_two_of_them_name_the_rank_that_they_share():
    timings = large_job(0)
    timings.figures["dp-cp"][259:512:8] *= 4
    (event,) = judge(timings, ACCELERATOR)
    assert "a link is slow in the dp-cp group of 32 ranks from 259 to 507, on node32, " in event.message
    timings.figures["tp"][264:272] *= 4
    assert named(timings, ACCELERATOR) == [(["267"], ["link"])]
