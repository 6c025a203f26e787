import math
from types import SimpleNamespace

import pytest

from megatron_npu.core.optimizer_param_scheduler import OptimizerParamScheduler


def scheduler(style="linear", decay_style="constant", **options):
    optimizer = SimpleNamespace(param_groups=[{"lr_mult": 2.0, "wd_mult": 1.0}, {"wd_mult": 0.0}])
    end_wd = 0.1 if decay_style == "constant" else 0.3
    return OptimizerParamScheduler(optimizer, 0.2, 1.0, 0.1, 20, 100, style, 0.1, end_wd, 200, decay_style, **options)


@pytest.mark.parametrize(
    ("style", "options", "expected"),
    [
        ("constant", {}, {0: 0.2, 10: 0.6, 20: 1, 500: 1}),
        ("linear", {}, {40: 0.775, 100: 0.1, 101: 0.1}),
        ("cosine", {}, {40: 0.1 + 0.45 * (1 + math.sqrt(0.5)), 60: 0.55}),
        ("inverse-square-root", {}, {80: 0.5, 101: 0.1}),
        ("WSD", {"wsd_decay_steps": 40, "lr_wsd_decay_style": "linear"}, {60: 1, 70: 0.775, 100: 0.1}),
        ("WSD", {"wsd_decay_steps": 40, "lr_wsd_decay_style": "exponential"}, {80: 0.1 + 0.9 * (math.sqrt(2) - 1)}),
    ],
)
def test_learning_rate(style, options, expected):
    schedule = scheduler(style, **options)
    for samples, rate in expected.items():
        schedule.step(samples - schedule.num_steps)
        assert [group["lr"] for group in schedule.optimizer.param_groups] == pytest.approx([2 * rate, rate])


@pytest.mark.parametrize(("style", "expected"), [("linear", 0.15), ("cosine", 0.2 - 0.1 * math.sqrt(0.5))])
def test_weight_decay(style, expected):
    schedule = scheduler(decay_style=style)
    schedule.step(50)
    assert [group["weight_decay"] for group in schedule.optimizer.param_groups] == pytest.approx([expected, 0])


@pytest.mark.parametrize(("override", "rate"), [(False, 0.775), (True, 1.0)])
def test_loading_keeps_the_clock_and_takes_the_stored_curve_unless_overridden(override, rate):
    stored = scheduler("linear")
    stored.step(40)
    loaded = scheduler("constant", override_opt_param_scheduler=override)
    loaded.load_state_dict(stored.state_dict())
    assert (loaded.num_steps, loaded.optimizer.param_groups[1]["lr"]) == (40, pytest.approx(rate))
