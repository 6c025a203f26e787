"""The benchmarks end on the simulated NPU."""

import re
import sys

import pytest

from tests.device.simulation import MARKS, Simulation

pytestmark = MARKS


@pytest.mark.parametrize(
    ("name", "report"),
    [("experts", r"SequentialMLP .* \d+\.\d\dx"), ("step", r"fp32 masters +\d(.*\n)+its MoE part +\d+ +0\n")],
)
def test_a_benchmark_ends(name, report, tmp_path_factory):
    command = f"-m megatron_npu bench {name} --model tiny --rounds 1"
    output = Simulation(tmp_path_factory).launch([sys.executable, *command.split()])
    assert "Ascend910B3, bfloat16" in output and re.search(report, output), output
