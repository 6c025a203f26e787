"""Muon as users reach it: through `pretrain`, `plan` and `verify`."""

import pytest

from tests.tools.plan.launches import DEEPSEEK_V3, QWEN3_30B, command, plan
from tests.training.commands import DENSE, EP, FAST, MOE, TP, figures, pretrain_on, refusal_on

MUON = "--optimizer muon --muon-fp32-matmul-prec highest --muon-extra-scale-factor 0.2 --train-iters 3"
OVERLAPPED = "--optimizer dist_muon --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"


def test_a_run_resumes_on_another_layout_and_says_what_has_changed(tmp_path):
    run = f"{MOE} {MUON} --save {tmp_path}/run"
    whole = pretrain_on(1, f"{MOE} {MUON} --adam-beta2 0.999")
    first = pretrain_on(2, f"{run} {FAST} {OVERLAPPED} --exit-interval 2")
    assert "saved with --optimizer muon, and --optimizer adam cannot" in refusal_on(2, f"{run} --optimizer adam")
    second = pretrain_on(2, f"{run} {TP} --muon-tp-mode distributed")
    assert figures(first + second) == pytest.approx(figures(whole), rel=1e-4)
    assert "with other options: --muon-tp-mode is distributed, not duplicated" in second
    assert "no effect" not in first and "other options" not in first


@pytest.mark.slow
def test_eight_steps_on_shards_equal_one_ranks():
    """The routers' own losses are left out, as they depend on which tokens meet."""
    flags = f"{MOE} {MUON} --train-iters 8 --global-batch-size 6 --moe-aux-loss-coeff 0 --moe-z-loss-coeff 0"
    flags += " --micro-batch-size 1 --num-layers 1 --lr 3e-3"
    serial = figures(pretrain_on(1, flags))
    for ranks, layout in ((2, TP), (2, f"{EP} {FAST}"), (3, "--use-distributed-optimizer")):
        assert figures(pretrain_on(ranks, f"{flags} {layout}")) == pytest.approx(serial, rel=1e-5), layout


def test_an_adamw_run_gives_muon_only_its_weights(tmp_path):
    log = pretrain_on(1, f"{DENSE} --train-iters 1 --save {tmp_path} --muon-use-nesterov")
    assert "--muon-nesterov has no effect without --optimizer muon" in log
    assert "--no-load-optim" in refusal_on(1, f"{DENSE} {MUON} --load {tmp_path}")
    assert figures(pretrain_on(1, f"{DENSE} {MUON} --bf16 --load {tmp_path} --no-load-optim"))


def test_fp16_is_refused():
    assert "--optimizer muon cannot be combined with --fp16" in refusal_on(1, f"{DENSE} {MUON} --fp16")


def test_plan_counts_the_state_and_the_iterations(capsys):
    flags = f"{MOE} {FAST} {EP} --world-size 4 --use-distributed-optimizer --vocab-size 4000"
    adam, muon = (plan(capsys, f"{flags} --optimizer {name}")["stages"][0] for name in ("adam", "muon"))
    # The fullest replica owns nothing dense but embedding, and keeps one moment less for half of two layers' experts.
    assert adam["optimizer_bytes"] - muon["optimizer_bytes"] == 4 * (2 * 2 * 3 * 16 * 32) // 2
    assert 0 < muon["muon_share"] < 1 and "muon_share" not in adam
    assert muon["sent_bytes"]["dp"] > adam["sent_bytes"]["dp"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{QWEN3_30B} --world-size 32 --pipeline-model-parallel-size 1 --optimizer muon --overlap-grad-reduce",
        f"{DEEPSEEK_V3} --world-size 64 --pipeline-model-parallel-size 1 --optimizer dist_muon --mla-mm-split "
        "--muon-tp-mode blockwise",
    ],
    ids=["qwen", "deepseek"],
)
def test_verify_passes(capsys, flags):
    status, output, _ = command(capsys, f"verify {flags}")
    assert status == 0, output
    assert ("switched off: --muon-tp-mode" in output) == ("blockwise" in flags)
