"""Paired passes from the command line: what start-up says, and the figures of one rank."""

import pytest

from megatron_npu.training.arguments import core_transformer_config_from_args, inert_flags
from tests.tools.plan.launches import DEEPSEEK_V3, command
from tests.training.commands import EP, FAST, MOE, TP, figures, pretrain_on
from tests.training.flags.test_flag_tables import checked
from tests.training.lora.runs import LORA
from tests.training.tasks.comparison import CP, PP, step_on
from tests.training.tasks.records import Rows, random_records
from tests.training.tasks.test_packing import MODEL, assert_same

PAIRED, MEGATRONS = "--moe-fb-overlap", "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"
GROUPED = f"{MOE} --moe-grouped-gemm --num-layers 4"
VIRTUAL, V = f"{PP} --num-layers-per-virtual-pipeline-stage 1", f"{PP} --schedules-method dualpipev"


@pytest.mark.parametrize(
    ("world", "flags", "notice"),
    [
        (2, f"{EP} {PAIRED}", None),
        (2, f"{EP} {MEGATRONS} --moe-zero-memory level1", None),
        (4, f"{EP} {PAIRED} {VIRTUAL}", None),
        (4, f"{EP} {PAIRED} {V} --global-batch-size 12", None),
        (4, f"{EP} {PAIRED} {V}", "takes at least 3 micro-batches"),
        (2, f"{EP} {PAIRED} --global-batch-size 4", "takes at least 2 micro-batches"),
        (4, f"{EP} {MEGATRONS} {PP}", "only with virtual stages"),
        (1, PAIRED, "--moe-fb-overlap does nothing without EP above 1"),
        (2, f"{EP} --delay-wgrad-compute", "does nothing without --overlap-moe-expert-parallel-comm"),
        (2, f"{EP} {MEGATRONS} --optimization-level 1", "turns off"),
    ],
)
def test_start_up_speaks_only_where_no_passes_are_paired(world, flags, notice):
    args = checked(f"{GROUPED} {flags}", world)
    assert not inert_flags(args)
    if notice is None:
        assert not args.notices and core_transformer_config_from_args(args).pairs_passes
    else:
        assert [notice in each for each in args.notices] == [True]


@pytest.mark.parametrize(
    ("model", "world", "layout"),
    [
        (f"{LORA} --n-shared-experts 1", 2, f"{EP} {MEGATRONS} --use-distributed-optimizer --overlap-grad-reduce"),
        ("--mtp-num-layers 1", 4, f"{EP} {FAST} {PAIRED} {V} --overlap-grad-reduce"),
        pytest.param(
            "", 4, f"{EP} {PAIRED} {V} --dualpipev-dw-detach --moe-zero-memory level0", marks=pytest.mark.slow
        ),
        pytest.param(LORA, 4, f"{EP} {TP} {PAIRED} --moe-zero-memory level1", marks=pytest.mark.slow),
        pytest.param(
            "--first-k-dense-replace 1",
            4,
            f"{EP} {PAIRED} {VIRTUAL} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["lora", "dualpipev", "split-passes", "lora-tp", "virtual"],
)
def test_the_command_prints_the_figures_of_one_rank(model, world, layout):
    flags = f"{GROUPED} {model} --micro-batch-size 1 --train-iters 2"
    expected = pytest.approx(figures(pretrain_on(1, flags)), rel=1e-4)
    assert figures(pretrain_on(world, f"{flags} {layout}")) == expected


def test_packed_records_stay_with_their_micro_batch_when_its_partner_recomputes_the_same_layer():
    shapes = [[(3, 2), (5, 3), (6, 5)], [(9, 4), (7, 2)], [(4, 1)]]
    task = Rows([random_records(each, 60) for each in shapes])
    flags = f"{MODEL} --moe-router-load-balancing-type seq_aux_loss --global-batch-size 3 --mtp-num-layers 1"
    assert_same(step_on(2, f"{flags} {CP} {EP} {PAIRED} --moe-layer-recompute", task), step_on(1, flags, task))


@pytest.mark.slow
def test_verify_passes_a_launch_with_paired_passes(capsys):
    layout = "--world-size 32 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
    status, output, _ = command(capsys, f"verify {DEEPSEEK_V3} {layout} {MEGATRONS} --moe-zero-memory level0")
    assert status == 0 and "EP=2" in output and "2 micro-batches" in output, output


@pytest.mark.parametrize(("level", "notices"), [("level0", 1), ("level1", 0)])
def test_a_count_of_zero_memory_layers_is_named_where_it_does_nothing(level, notices):
    args = checked(f"{GROUPED} {EP} {PAIRED} --moe-zero-memory {level} --moe-zero-memory-num-layers 2", 2)
    assert ["--moe-zero-memory-num-layers does nothing" in each for each in args.notices] == [True] * notices
