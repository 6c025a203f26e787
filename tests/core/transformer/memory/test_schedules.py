"""Recompute ahead of a gradient, and of whole passes in the bubble."""

import itertools
from unittest import mock

import pytest

from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.early_recompute import dropped_passes
from megatron_npu.core.pipeline_parallel.executor import Executor
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.tensor_parallel import random
from tests.core.transformer.memory.copies import late_copies
from tests.core.transformer.memory.test_policy import BLOCK, FULL, NORM, PER_RANK, SWAP
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MOE, MTP, OVERLAP, tiny_config

AHEAD, BUBBLE = {"recompute_in_advance": True}, {"recompute_in_bubble": True}
VIRTUAL = {**MOE, "num_layers": 4, "pp": 2, "vpp": 2}


def most_alive(schedule, rank, dropped):
    alive = most = 0
    for step in schedule.passes(rank):
        is_forward = step.direction == "forward"
        alive += is_forward != (step in dropped)
        most = max(most, alive)
        alive -= not is_forward
    return most


def test_dropped_passes_leave_at_most_ranks_times_chunks_alive():
    config = tiny_config(**BUBBLE)
    for ranks, chunks, rounds in itertools.product((2, 3, 8), (1, 2, 4), (1, 2, 5)):
        for kind in (Schedule, DualPipeV) if chunks == 2 else (Schedule,):
            schedule = kind(ranks, rounds * ranks, chunks)
            for rank in range(ranks):
                dropped, plain = dropped_passes(schedule, rank, config), most_alive(schedule, rank, ())
                assert most_alive(schedule, rank, dropped) == min(plain, ranks * chunks)
                assert bool(dropped) == (plain > ranks * chunks)
                assert all(step.stage != schedule.placement.last_stage for step in dropped)


def _second_passes(settings):
    """How many ran before a wait for a gradient, and how many inside backward."""
    counts, recompute, wait, is_waiting = [0, 0], random._recompute, Executor._wait, []

    def counted(ctx):
        counts[not is_waiting] += 1
        return recompute(ctx)

    def waiting(self, action):
        is_waiting.append(True)
        wait(self, action)
        is_waiting.pop()

    with mock.patch.object(random, "_recompute", counted), mock.patch.object(Executor, "_wait", waiting), late_copies():
        check_training({**settings, "offload_min_bytes": 0}, global_micro_batches=6 * settings.get("ep", 1), steps=1)
    return counts


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param({**VIRTUAL, **SWAP, **BLOCK, **PER_RANK, **AHEAD}, [[12, 0], [6, 6]], id="mlps"),
        pytest.param({**VIRTUAL, **BUBBLE, **SWAP, **NORM}, None, id="bubble"),
        pytest.param({**VIRTUAL, **FULL}, [[0, 12], [0, 12]], id="not ahead", marks=pytest.mark.slow),
        pytest.param(
            {**VIRTUAL, **FULL, **AHEAD, "vpp": None, "swap_layer_input": True},
            [[6, 6], [0, 12]],
            id="1f1b",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_recompute_runs_before_the_wait_and_only_once(settings, expected):
    if expected is None:
        dropped = [len(dropped_passes(Schedule(2, 6, 2), rank, tiny_config(**BUBBLE))) // 2 for rank in range(2)]
        expected = [[count, 0] for count in dropped]
        assert any(dropped)
    assert run_on_ranks(2, _second_passes, settings) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {**BUBBLE, **MTP, "schedules_method": "dualpipev", "dualpipev_dw_detach": True}),
        (2, {**AHEAD, **BLOCK, **PER_RANK, "recompute_num_layers": 1, "schedules_method": "dualpipev"}),
        (4, {**AHEAD, **BUBBLE, **BLOCK, **OVERLAP, **NORM, "ep": 2, "moe_fb_overlap": True}),
    ],
    ids=["v, bubble", "v, ahead", "pairs"],
)
def test_offload_under_split_and_paired_passes(ranks, settings):
    assert any(ahead for ahead, _ in run_on_ranks(ranks, _second_passes, {**VIRTUAL, **SWAP, **settings}))
