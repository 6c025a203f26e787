"""The benchmarks run and report. Nothing here asserts a speed."""

import re
import sys

import pytest
import torch

from megatron_npu.tools.bench import slow_link
from megatron_npu.tools.bench.measure import alternate
from megatron_npu.tools.bench.trainers import OurTrainer, transformers_model
from megatron_npu.tools.bench.workloads import WORKLOADS
from tests.launcher import run_on_ranks
from tests.training.commands import launch


@pytest.mark.parametrize(
    ("flags", "report"),
    [
        ("step --peer-settings grouped_mm", r"speed over transformers: \d+\.\d\dx"),
        ("experts", r"SequentialMLP .* \d+\.\d\dx"),
        ("overlap", r"alltoall_seq, shared expert .* \d+\.\d\dx"),
    ],
    ids=["step", "experts", "overlap"],
)
def test_a_benchmark_prints_its_ratios(flags, report):
    pytest.importorskip("transformers")
    status, output = launch(
        [sys.executable, "-m", "megatron_npu", "bench", *f"{flags} --model tiny --rounds 1".split()], 240
    )
    assert status == 0 and re.search(report, output), output


def our_parameter_count():
    return sum(param.numel() for param in OurTrainer(WORKLOADS["tiny"], torch.float32).run.model[0].parameters())


def test_both_sides_train_a_model_of_the_same_size():
    pytest.importorskip("transformers")
    assert run_on_ranks(1, our_parameter_count) == [transformers_model(WORKLOADS["tiny"], "eager").num_parameters()]


def test_sides_alternate_and_the_warm_up_is_not_counted():
    clock = iter(range(100))
    timings = alternate({"a": clock.__next__, "b": clock.__next__}, rounds=2)
    assert (timings["a"].rounds, timings["b"].rounds) == ([2, 4], [3, 5])


def test_the_link_is_shaped_only_in_a_namespace_of_our_own(monkeypatch):
    monkeypatch.setattr(slow_link.subprocess, "run", lambda *args, **kwargs: pytest.fail("touched an interface"))
    with pytest.raises(RuntimeError, match="not our own"):
        slow_link.Link()
