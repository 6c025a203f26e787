"""The benchmarks end on the simulated NPU."""

import re
import sys

import pytest

from tests.device import test_simulated
from tests.training.commands import ROOT, launch

pytestmark = test_simulated.pytestmark


@pytest.mark.parametrize(
    ("name", "report"), [("experts", r"SequentialMLP .* \d+\.\d\dx"), ("step", r"megatron_npu, fp32 masters +\d")]
)
def test_a_benchmark_ends(name, report, tmp_path_factory):
    command = f"tests/device/simulated/run_command.py bench {name} --model tiny --rounds 1"
    built = tmp_path_factory.getbasetemp() / "simulated_npu"
    environment = {"MEGATRON_NPU_DEVICE": "npu", "PYTHONPATH": str(ROOT), "TORCH_EXTENSIONS_DIR": str(built)}
    status, output = launch([sys.executable, *command.split()], timeout=900, **environment)
    assert status == 0 and "Ascend910B3, bfloat16" in output and re.search(report, output), output
