"""With one seed, the printed figures do not depend on the layout or on the fast paths."""

import functools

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


@pytest.mark.parametrize("recompute", ["full --recompute-method uniform --recompute-num-layers 1", "selective"])
def test_recompute_replays_dropout_and_jitter(recompute):
    noisy = f"{MOE} {TP} --hidden-dropout 0.2 --attention-dropout 0.2 --moe-input-jitter-eps 0.1"
    plain = figures(pretrain_on(2, noisy))
    assert plain != pytest.approx(on_one_rank(MOE), rel=1e-3)
    assert figures(pretrain_on(2, f"{noisy} --recompute-granularity {recompute}")) == pytest.approx(plain, rel=1e-5)
