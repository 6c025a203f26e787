"""The benchmarks run and report. Nothing here asserts a speed."""

import re
import sys

import pytest

from megatron_npu.tools.bench import slow_link
from megatron_npu.tools.bench.measure import Figure, alternate
from tests.training.commands import launch


@pytest.mark.parametrize(
    ("flags", "report"),
    [
        ("overlap", r"alltoall_seq, shared expert .* \d+\.\d\dx"),
        pytest.param("overlap --paired", r"paired .* \d+\.\d\dx", marks=pytest.mark.slow),
        pytest.param(
            "scaling", r"(?s)10x experts .*windowed layer, 10x .*DeltaNet, 10x .* \d+\.\d\dx", marks=pytest.mark.slow
        ),
        pytest.param("ring", r"window: time at ten times the length +\d+\.\d\d", marks=pytest.mark.slow),
    ],
    ids=["overlap", "paired", "scaling", "ring"],
)
@pytest.mark.long
def test_a_benchmark_prints_its_ratios(flags, report):
    status, output = launch(
        [sys.executable, "-m", "megatron_npu", "bench", *f"{flags} --model tiny --rounds 1".split()], 240
    )
    assert status == 0 and re.search(report, output), output


def test_sides_alternate_and_the_warm_up_is_not_counted():
    clock = iter(range(100))
    timings = alternate({"a": clock.__next__, "b": clock.__next__}, rounds=2)
    assert (timings["a"].rounds, timings["b"].rounds) == ([2, 4], [3, 5])


def test_the_link_is_shaped_only_in_a_namespace_of_our_own(monkeypatch):
    monkeypatch.setattr(slow_link.subprocess, "run", lambda *args, **kwargs: pytest.fail("touched an interface"))
    with pytest.raises(RuntimeError, match="not our own"):
        slow_link.Link()


@pytest.mark.long
def test_one_command_writes_a_table_and_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    flags = f"--only experts --model tiny --rounds 1 --output-dir {tmp_path}"
    status, output = launch([sys.executable, "-m", "megatron_npu", "bench", *flags.split()], 240)
    assert status == 0 and re.search(r"SequentialMLP .* \d+\.\d\dx", output), output
    assert re.search(r"\| \d+\.\d\d \| at least 0\.70 \| (yes|no) \|", (tmp_path / "benchmarks.md").read_text())
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


def test_a_figure_is_held_against_its_own_side_of_the_target():
    assert [Figure("", value, least=1.2).is_met for value in (1.19, 1.2)] == [False, True]
    assert [Figure("", value, most=0.6).is_met for value in (0.6, 0.61)] == [True, False]
