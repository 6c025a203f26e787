import math
import re

import numpy as np
import pytest

from megatron_npu.training.metrics.tensorboard import load_heat_map
from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, logged_steps, pretrain_on

LINE = (
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration {8}3/ {7}5 \| consumed samples: {11}24 \| "
    r"elapsed time per iteration \(ms\): \d+\.\d \| learning rate: 6\.000000E-03 \| global batch size: {5}8 \| "
    r"lm loss: \d\.\d{6}E\+00 \| load_balancing_loss: \S+ \| z_loss: \S+ \| loss scale: 1\.0 \| "
    r"grad norm: (0\.0*\d{7}|[1-9]\d*\.\d{6}) \| "
    r"number of skipped iterations: {3}0 \| number of nan iterations: {3}0 \| "
)


def test_the_line_is_megatrons_and_the_summary_names_layout_and_features():
    log = pretrain_on(2, f"{MOE} {EP} {FAST} {OVERLAP} --n-shared-experts 1 --disable-gloo-group --eval-iters 2")
    assert len(re.findall(LINE, log)) == 1
    assert re.search(r" validation loss at iteration 5 on test set \| lm loss value: \S+ \| lm loss PPL: \S+ \| ", log)
    assert re.search(r"layout: +TP=1 PP=1 CP=1 DP=2 EP=2", log)
    assert re.search(r"features: .*--moe-grouped-gemm.*--moe-alltoall-overlap-comm", log)
    assert re.search(r"no effect: +--disable-gloo-group\n", log)
    assert log.count("turns on --moe-shared-expert-overlap") == 1
    first = logged_steps(log)[1]
    assert first["lm loss"] == pytest.approx(math.log(61), rel=0.02)
    assert first["tokens/s"] == pytest.approx(8 * 16 * 1000 / first["elapsed time per iteration (ms)"], rel=0.05)


def test_a_line_holds_the_mean_of_its_interval():
    each, pairs = (logged_steps(pretrain_on(2, f"{MOE} --log-interval {interval}")) for interval in (1, 2))
    assert list(pairs) == [2, 4]
    for name in ("lm loss", "z_loss"):
        assert pairs[4][name] == pytest.approx((each[3][name] + each[4][name]) / 2, rel=1e-5)


def test_expert_health_shows_dropped_tokens_and_idle_experts():
    # With equal logits every token chooses the same two of four experts, which keep a quarter of them.
    flags = f"{MOE} {EP} --init-method-std 0 --train-iters 1 --moe-expert-capacity-factor 0.5"
    step = logged_steps(pretrain_on(2, flags))[1]
    assert (step["expert load (max/mean)"], step["dropped tokens (%)"], step["idle experts"]) == (2, 75, 4)
    assert "idle experts" not in logged_steps(pretrain_on(1, DENSE))[1]


def test_tensorboard_gets_the_figures_and_a_heat_map(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    steps = logged_steps(pretrain_on(2, f"{MOE} {EP} --tensorboard-dir {tmp_path}"))
    board = events.EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in board.Scalars("lm loss")] == pytest.approx([s["lm loss"] for s in steps.values()])
    image = board.Images("expert load, layer by expert")[-1]
    assert (image.step, image.width / image.height) == (5, 4 / 2)


def test_the_heat_map_is_blue_when_idle_and_red_when_busy():
    idle, even, busy = load_heat_map(np.array([[0, 5, 10]]))[0, ::170].astype(int)
    assert idle[2] > idle[0] + 100 and busy[0] > busy[2] + 100 and even.min() > 240
