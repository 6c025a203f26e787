import math

import numpy as np
import pytest

from megatron_npu.tools.report.comparison import compare
from megatron_npu.tools.report.summary import summary_lines
from tests.tools.report.files import metrics_lines, run_of, step_line

NOISY = np.random.default_rng(0).uniform(2, 4, 60)


def compared(folder, *runs):
    return compare(*(run_of(folder, metrics_lines(losses)) for losses in runs))


def logged(losses, interval):
    return {end: losses[end - interval : end].mean() for end in range(interval, len(losses) + 1, interval)}


def test_runs_part_at_the_first_step_beyond_the_tolerance(tmp_path):
    comparison = compared(tmp_path, dict.fromkeys(range(1, 6), 4), {2: 4, 3: 4.002, 4: 3.9, 5: 4, 6: 9})
    assert [comparison.parting_step(share) for share in (0, 4e-4, 6e-4, 0.024, 0.026)] == [3, 3, 4, 4, None]


@pytest.mark.parametrize(
    ("first", "other", "step"), [(4, "nan", 2), ("inf", 4, 2), ("nan", "nan", None), (0, 0, None), (0, 1, 2)]
)
def test_a_loss_that_is_not_finite_parts_from_one_that_is(tmp_path, first, other, step):
    comparison = compared(tmp_path, {1: 4, 2: first}, {1: 4, 2: other})
    assert comparison.parting_step(1e6) == step
    assert ("parts from" in "".join(summary_lines([], [comparison], 1e6))) == bool(step)


@pytest.mark.parametrize("intervals", [(1, 10), (10, 1), (4, 6), (5, 5)])
def test_runs_with_other_log_intervals_are_compared_over_the_same_steps(tmp_path, intervals):
    window, later = math.lcm(*intervals), NOISY * np.where(np.arange(1, 61) > 33, 1.5, 1)
    same = compared(tmp_path, *(logged(NOISY, interval) for interval in intervals))
    assert same.difference.steps.tolist() == list(range(window, 61, window)) and same.parting_step(1e-12) is None
    assert bool(same.notes) == (intervals[0] != intervals[1])
    parted = compared(tmp_path, logged(NOISY, intervals[0]), logged(later, intervals[1]))
    assert parted.parting_step(1e-3) == math.ceil(34 / window) * window


@pytest.mark.parametrize("interval", [1, 10])
@pytest.mark.parametrize("missing", [[1], [2], [25], [25, 26], [59], range(1, 24)])
def test_missing_lines_do_not_part_runs(tmp_path, interval, missing):
    holed = {step: loss for step, loss in logged(NOISY, 1).items() if step not in missing}
    comparison = compared(tmp_path, holed, logged(NOISY, interval))
    assert len(comparison.difference.steps) >= 3 and comparison.parting_step(1e-12) is None


def test_runs_with_no_step_in_common_are_not_said_to_agree(tmp_path):
    for runs in (({1: 4, 2: 4}, {3: 4, 4: 4}), ({1: 4}, {2: 4})):
        assert "cannot be compared" in summary_lines([], [compared(tmp_path, *runs)], 1e-3)[0]


def test_another_learning_rate_is_named(tmp_path):
    runs = (run_of(tmp_path, [step_line(1, 4), step_line(2, 4, rate=rate)]) for rate in (1e-4, 2e-4))
    assert compare(*runs).notes == ["At step 2 they first differ in learning rate: 0.0002 against 0.0001."]


def test_a_step_that_one_run_skipped_is_named(tmp_path):
    runs = (run_of(tmp_path, [step_line(1, 4), step_line(2, loss), step_line(3, 4)]) for loss in (4, None))
    assert compare(*runs).notes == ["run logs no loss at 1 of the shared steps, first at step 2."]
