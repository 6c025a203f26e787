"""DualPipeV's order, and which launches get it. No process is started."""

import itertools
from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import schedules as torch_schedules

from megatron_npu.core.pipeline_parallel.actions import actions_of
from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Durations, Pair, Schedule, WeightPass, passes_of
from megatron_npu.core.runtime.stage_placement import VShapedPlacement
from megatron_npu.tools.plan.stages import bubble
from megatron_npu.training.arguments import inert_flags
from tests.core.pipeline_parallel.test_actions import duration
from tests.training.commands import MOE
from tests.training.flags.test_flag_tables import checked

V = "--schedules-method dualpipev"
PP = "--pipeline-model-parallel-size 2"


def idle_time(schedule, costs):
    """Of the rank that is busiest, which idles least."""
    pairs = max(sum(isinstance(step, Pair) for step in schedule.steps(rank)) for rank in range(schedule.ranks))
    work = 2 * schedule.microbatches * (costs.forward + costs.inputs + costs.weights) - pairs * costs.saved
    return duration(schedule, costs) - work


@pytest.mark.parametrize("ranks", range(2, 17))
def test_idle_time_and_live_activations_follow_the_formulas(ranks):
    count = 2 * ranks + ranks % 3
    for splits, factor in ((True, 2), (False, 4)):
        schedule = DualPipeV(ranks, count, paired=True, splits_last_passes=splits)
        assert idle_time(schedule, Durations()) == schedule.idle_time() == factor * (ranks - 1)
        for rank in range(ranks):
            passes = (each for action in actions_of(schedule, rank) for each in passes_of(action))
            assert max(itertools.accumulate(1 if p.direction == "forward" else -1 for p in passes)) == 2 * ranks + 1
        unpaired = DualPipeV(ranks, count, splits_last_passes=splits)
        assert idle_time(unpaired, Durations()) == unpaired.idle_time() <= factor * (ranks - 1)


@pytest.mark.parametrize("costs", [Durations(4, 4, 2), Durations(5, 5, 4), Durations(4, 4, 4, 2)])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_idle_time_for_other_durations(ranks, costs):
    """The formula takes the forward pass to be as long as the gradient of the input."""
    backward = costs.inputs + costs.weights
    pair = costs.forward + backward - costs.saved
    schedule = DualPipeV(ranks, 3 * ranks, paired=True, splits_last_passes=True)
    assert idle_time(schedule, costs) == (ranks - 1) * (pair + backward - 3 * costs.weights)


def test_the_bubble_is_smaller_than_that_of_two_interleaved_chunks():
    assert bubble(DualPipeV(4, 16, paired=True, splits_last_passes=True)) == 6 / 102 < bubble(Schedule(4, 16, 2))


@pytest.mark.skipif(not hasattr(torch_schedules, "ScheduleDualPipeV"), reason="this torch has no DualPipeV")
@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (2, 7), (3, 6), (4, 10), (5, 13), (8, 20)])
def test_the_order_is_torchs(ranks, count):
    schedule = DualPipeV(ranks, count, paired=True, splits_last_passes=True)
    sizes = SimpleNamespace(pp_group_size=ranks, _n_microbatches=count, num_stages=2 * ranks, _num_stages=2 * ranks)

    def ours(step, split):
        if isinstance(step, WeightPass):
            return [f"{step.backward.stage}W{step.backward.microbatch}"]
        kinds = {"forward": "F", "backward": "I" if step in split else "B"}
        return [f"{each.stage}{kinds[each.direction]}{each.microbatch}" for each in passes_of(step)]

    for rank in range(ranks):
        theirs = torch_schedules.ScheduleDualPipeV._calculate_single_rank_operations(sizes, rank)
        expected = [list(map(repr, action.sub_actions or [action])) for action in theirs if action]
        assert [ours(step, schedule.split_passes(rank)) for step in schedule.steps(rank)] == expected


def test_a_list_of_layers_is_by_stage_or_by_rank():
    placement = VShapedPlacement(2, 2)
    assert list(map(len, placement.split_layers(8, listed=[1, 3, 4, 0]))) == [1, 3, 4, 0]
    assert list(map(len, placement.split_layers(8, listed=[2, 6]))) == [1, 3, 3, 1]


@pytest.mark.parametrize(
    ("flags", "world", "reason", "chunks"),
    [
        ("--num-layers 4", 1, "--pipeline-model-parallel-size above 1", None),
        (f"{PP} --num-layers 6", 2, "divide into 4 stages", None),
        (f"{PP} --num-layers 4 --num-layer-list 1,3", 2, "divide into 4 stages", None),
        (f"{PP} --num-layers 8 --decoder-last-pipeline-num-layers 2", 2, "both ends", None),
        (f"{PP} --num-layers 8 --num-layers-per-virtual-pipeline-stage 2", 2, "runs as interleaved 1F1B", 2),
    ],
)
def test_a_launch_that_cannot_have_it_runs_1f1b_and_says_why(flags, world, reason, chunks):
    args = checked(f"{MOE} {V} --dualpipev-dw-detach {flags}", world)
    assert (args.schedules_method, args.virtual_pipeline_model_parallel_size) == (None, chunks)
    assert reason in args.notices[0] and "--dualpipev-dw-detach does nothing" in args.notices[1]


def test_a_launch_that_can_have_it_gets_no_warning():
    args = checked(f"{MOE} {V} --dualpipev-dw-detach {PP} --num-layers 4 --global-batch-size 2", 2)
    assert (args.schedules_method, args.notices, inert_flags(args)) == ("dualpipev", [], [])
