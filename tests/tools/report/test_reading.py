import json
import math
import random
from pathlib import Path

import pytest

from megatron_npu.tools.report.runs import default_labels, read_run
from tests.tools.report.files import metrics_lines, points, run_of, step_line

LOG = [
    "> building GPT model ...",
    step_line(1, 9.5),
    "[Rank 0] (after 1 iterations) memory (MB) | allocated: 1 | max allocated: 70.5 | reserved: 2 | max reserved: 90.0",
    "[Rank 8] (after 1 iterations) memory (MB) | allocated: 1 | max allocated: 50.0 | reserved: 2 | max reserved: 60.0",
    step_line(2, 8.25),
    " iteration 2 | spike: wiki | document 7: like iteration 9/ 10 | lm loss: 1 |",
    " validation loss at iteration 2 | lm loss value: 8.500000E+00 | lm loss PPL: 4.914769E+03 | ",
    " validation loss at iteration 2 on validation set my wiki | lm loss value: 7.000000E+00 | lm loss PPL: 1.0E+03 | ",
    " validation loss at iteration 2 on test set | lm loss value: 8.750000E+00 | lm loss PPL: 6.310688E+03 | ",
]
EXPECTED = {
    "consumed samples": {1: 8, 2: 16},
    "elapsed time per iteration (ms)": {1: 812.4, 2: 812.4},
    "learning rate": {1: 1e-4, 2: 1e-4},
    "lm loss": {1: 9.5, 2: 8.25},
    "grad norm": {1: 1.25, 2: 1.25},
    "number of skipped iterations": {1: 0, 2: 0},
    "peak memory (MiB)": {1: 70.5},
    "peak reserved (MiB)": {1: 90},
    "lm loss validation": {2: 8.5},
    "lm loss validation/my wiki": {2: 7},
    "lm loss test": {2: 8.75},
}
SAVED = {
    "plain": lambda lines: "\n".join(lines),
    "windows": lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
    "torchrun": lambda lines: "".join(f"[default7]:{line}\n" for line in lines),
    "logger": lambda lines: "".join(f"3: 2025-03-01 10:00:00 | INFO | {line}\n" for line in lines),
    "colours": lambda lines: "".join(
        f"\x1b[32m{line.replace(': ', ': ' + chr(27) + '[1m')}\x1b[0m\n" for line in lines
    ),
    "progress bar": lambda lines: "".join(f" 10%|#  | 1/10\r{line}\n" for line in lines),
    "two ranks": lambda lines: "\n".join(lines + lines),
    "glued": lambda lines: "".join(lines[:3]) + "\n" + "\n".join(lines[3:]),
    "copied from a web page": lambda lines: "\n".join(lines).replace(" ", "\xa0"),
    "zeros": lambda lines: "".join(f"\0\0{line}\n" for line in lines),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_alike_however_it_was_saved(tmp_path, form):
    (tmp_path / "log").write_bytes(SAVED[form](LOG).encode() + b"\n\xff\xfe not text\n")
    run = read_run(tmp_path / "log", "run")
    assert {name: points(run, name) for name in run.series} == EXPECTED
    assert run.events == [(2, "spike", "wiki | document 7: like iteration 9/ 10 | lm loss: 1 |")] and not run.notes


def test_a_metrics_file_has_the_logs_names(tmp_path):
    records = [
        {"iteration": 1, "lm loss": 9.5, "per layer": [1, 2], "host": "a", "none": None},
        {"iteration": "2", "lm loss": "nan", "grad norm": "-inf"},
        {"iteration": 2, "lm loss validation": 4.2, "lm loss validation ppl": 66.7, "lm loss validation/wiki": 4},
        {"iteration": 2, "lm loss test": 4.5, "lm loss test ppl": 90, "final": True},
        {"iteration": 1, "event": "straggler", "message": "rank 3"},
    ]
    run = run_of(tmp_path, map(json.dumps, records))
    assert run.series.keys() == {
        "lm loss",
        "grad norm",
        "lm loss validation",
        "lm loss validation/wiki",
        "lm loss test",
    }
    assert math.isnan(points(run)[2]) and points(run, "grad norm") == {2: -math.inf}
    assert run.events == [(1, "straggler", "rank 3"), (2, "nan", "the lm loss is not finite")]


@pytest.mark.parametrize("last", [step_line(2, 1.234567e-3), metrics_lines({2: 1.234567e-3})[0]], ids=["log", "json"])
def test_a_line_that_is_cut_anywhere_gives_no_wrong_figure(tmp_path, last):
    for length in range(len(last)):
        for rest in ("", step_line(3, 7.0)):  # a restarted job appends to the same line
            losses = points(run_of(tmp_path, [step_line(1, 9.5), last[:length] + rest]))
            assert losses.pop(2, 1.234567e-3) == 1.234567e-3
            assert losses == ({1: 9.5, 3: 7.0} if rest else {1: 9.5})


def test_damaged_lines_of_a_metrics_file_are_named(tmp_path):
    damaged = ['{"iteration": 2, "lm lo', '{"iteration": -1}', '{"iteration": NaN}', '{"a":' + "[" * 100_000, "7"]
    run = run_of(tmp_path, [*metrics_lines({1: 9.5}), "", *damaged, *metrics_lines({3: 7})])
    assert points(run) == {1: 9.5, 3: 7}
    assert run.notes == ["line 3 is not a whole JSON object with an iteration, and is left out, and so are 4 more"]


def test_a_resumed_run_holds_what_it_did_last(tmp_path):
    for seed in range(30):
        rng, lines, expected, step = random.Random(seed), [], {}, 0
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, step)
            expected = {kept: loss for kept, loss in expected.items() if kept <= start}
            for step in range(start + 1, start + rng.randint(2, 9)):
                expected[step] = rng.randint(1, 10**6)
                lines.append(step_line(step, expected[step]))
        assert points(run_of(tmp_path, lines)) == expected, seed


def test_abandoned_steps_are_named_and_logs_joined_out_of_order_lose_none(tmp_path):
    evaluation = " validation loss at iteration 4 | lm loss value: 1.0E+00 | "
    run = run_of(tmp_path, [*(step_line(step, 5) for step in range(1, 6)), evaluation, step_line(3, 4)])
    assert points(run) == {1: 5, 2: 5, 3: 4} and "lm loss validation" not in run.series
    assert "steps 4 to 5 are left out" in run.notes[0] and [event[:2] for event in run.events] == [(3, "resume")]
    run = run_of(tmp_path, [step_line(step, step) for step in (1, 2, 5, 6, 3, 4)])
    assert points(run) == {step: step for step in range(1, 7)} and not run.events


def test_skipped_steps_in_megatrons_log_become_events(tmp_path):
    lines = [step_line(step, None, skipped=1) if step in (1, 2, 3, 5) else step_line(step, 4) for step in range(1, 7)]
    events = run_of(tmp_path, lines).events
    assert [event[:2] for event in events] == [(1, "skip"), (5, "skip")] and events[0].message.endswith("up to 3")


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("/a/old.log /a/new/checkpoints/metrics.jsonl", ["old.log", "new"]),
        ("/x/a/train.log /x/b/train.log", ["a/train.log", "b/train.log"]),
        ("/x/a/metrics.jsonl /x/a/metrics.jsonl", ["a (1)", "a (2)"]),
        ("/metrics.jsonl", ["/"]),
    ],
)
def test_labels_tell_the_runs_apart(paths, labels):
    assert default_labels([Path(path) for path in paths.split()]) == labels
