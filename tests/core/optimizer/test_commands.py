"""The optimizer's flags and its benchmark, as users reach them."""

import re
import sys

import pytest

from tests.core.optimizer.helpers import bare
from tests.training.commands import DENSE, MOE, figures, launch, logged_steps, pretrain_on, refusal_on


def test_the_distributed_optimizer_logs_the_same_run():
    overlapped = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
    plain, spread = (figures(pretrain_on(2, f"{MOE} --train-iters 3 {flags}")) for flags in ("", overlapped))
    assert spread == pytest.approx(plain, rel=1e-4)


def test_fp16_lowers_its_scale_until_it_trains():
    steps = logged_steps(pretrain_on(1, f"{DENSE} --fp16 --train-iters 20 --hysteresis 1"))
    assert steps[1]["loss scale"] == 2**31 and steps[20]["loss scale"] == steps[19]["loss scale"] < 2**24
    assert steps[20]["grad norm"] > 0


def test_flags_without_effect_are_named():
    log = pretrain_on(1, f"{DENSE} --train-iters 1 --bf16 --initial-loss-scale 4096 --hysteresis 1 --sgd-momentum 0.5")
    assert "--initial-loss-scale, --hysteresis have no effect" in log and "--sgd-momentum has no effect" in log
    assert logged_steps(log)[1]["loss scale"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--swap-optimizer", "--swap-optimizer needs --use-distributed-optimizer"),
        ("--overlap-param-gather", "--overlap-param-gather needs --use-distributed-optimizer"),
        ("--optimizer sgd --optimizer-selection fused_ema_adamw", "needs --optimizer adam"),
        ("--fp16 --initial-loss-scale 2 --min-loss-scale 4", "above --initial-loss-scale"),
        ("--loss-scale 0", "--loss-scale is 0"),
    ],
)
def test_clashing_flags_are_refused(flags, message):
    assert message in refusal_on(1, f"{DENSE} {flags}")


def test_the_library_checks_the_same_rules():
    with pytest.raises(ValueError, match="--swap-optimizer needs"):
        bare([], swap_optimizer=True)


@pytest.mark.long
def test_the_benchmark_prints_its_ratios():
    status, output = launch([sys.executable, "-m", "megatron_npu", "bench", "optimizer", "--model=tiny", "--rounds=1"])
    assert status == 0 and re.search(r"over torch: \d+\.\d\dx.*over a blocking save: \d+\.\d\dx", output, re.S), output
