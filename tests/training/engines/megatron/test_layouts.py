"""With one seed, the printed figures do not depend on the layout or on the fast paths."""

import functools
import re

import pytest

from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, TP, figures, logged_steps, pretrain_on


@functools.cache
def on_one_rank(flags):
    return figures(pretrain_on(1, f"{flags} --no-gradient-accumulation-fusion"))


@pytest.mark.parametrize(
    ("world", "layout"), [(1, ""), (2, ""), (2, TP), (2, "--tensor-model-parallel-size 2"), (4, TP)]
)
def test_dense(world, layout):
    assert figures(pretrain_on(world, f"{DENSE} {layout}")) == pytest.approx(on_one_rank(DENSE), rel=1e-4)


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        *((world, f"{layout} {paths}") for world, layout in [(1, ""), (2, ""), (2, TP)] for paths in ("", FAST)),
        *(
            (world, f"{layout} {paths}")
            for world, layout in [(2, EP), (4, EP), (4, f"{TP} {EP}")]
            for paths in ("--moe-token-dispatcher-type allgather", OVERLAP, f"{FAST} {OVERLAP} --moe-overlap-groups 4")
        ),
    ],
)
def test_moe(world, flags):
    assert figures(pretrain_on(world, f"{MOE} {flags}")) == pytest.approx(on_one_rank(MOE), rel=1e-4)


def test_another_seed_gives_other_figures():
    assert figures(pretrain_on(1, f"{MOE} --seed 7")) != pytest.approx(on_one_rank(MOE), rel=1e-3)


def test_bf16_follows_fp32():
    steps = logged_steps(pretrain_on(2, f"{MOE} {EP} {FAST} {OVERLAP} --bf16"))
    for iteration, step in steps.items():
        assert step["lm loss"] == pytest.approx(on_one_rank(MOE)[iteration, "lm loss"], rel=0.01)
    assert steps[1]["grad norm"] == pytest.approx(on_one_rank(MOE)[1, "grad norm"], rel=0.02)


def test_recompute_replays_dropout_and_jitter():
    noisy = f"{MOE} {TP} --hidden-dropout 0.2 --attention-dropout 0.2 --moe-input-jitter-eps 0.1"
    plain = figures(pretrain_on(2, noisy))
    assert plain != pytest.approx(on_one_rank(MOE), rel=1e-3)
    for recompute in ("full --recompute-method uniform --recompute-num-layers 1", "selective"):
        again = figures(pretrain_on(2, f"{noisy} --recompute-granularity {recompute} --exit-interval 2"))
        assert again == pytest.approx({key: value for key, value in plain.items() if key[0] <= 2}, rel=1e-5)


CP = "--context-parallel-size 2"


@pytest.mark.parametrize("documents", ["", "--reset-attention-mask --reset-position-ids --eod-mask-loss"])
@pytest.mark.parametrize(("world", "layout"), [(2, CP), (4, f"{CP} {EP} {OVERLAP}"), (4, f"{CP} {TP}")])
def test_context_parallelism(world, layout, documents):
    flags = f"{MOE} {documents}" + (" --calculate-per-token-loss" if documents else "")
    log = pretrain_on(world, f"{flags} {layout} --context-parallel-algo megatron_cp_algo")
    assert "context parallelism runs as a ring of 2" in log
    assert figures(log) == pytest.approx(on_one_rank(flags), rel=1e-4)


def test_resetting_the_attention_mask_changes_the_loss():
    assert on_one_rank(f"{MOE} --reset-attention-mask") != pytest.approx(on_one_rank(MOE), rel=1e-4)


@pytest.mark.parametrize("level", [0, 1])
def test_a_lower_optimization_level_names_what_it_turns_off_and_changes_no_result(level):
    flags = f"{MOE} {EP} {FAST} {OVERLAP} --moe-zero-memory level0 --overlap-grad-reduce --optimization-level {level}"
    log = pretrain_on(2, flags)
    (features,), (off,) = re.findall("features: (.*)", log), re.findall("turns off (.*)", log)
    for flag in ("--moe-alltoall-overlap-comm", "--moe-zero-memory", "--overlap-grad-reduce"):
        assert flag in off and flag not in features
    assert ("--gemm-gradient-accumulation-fusion" in off) == (level == 0)
    assert figures(log) == pytest.approx(on_one_rank(MOE), rel=1e-4)
