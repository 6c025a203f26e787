import re
import sys

import pytest

from tests.training.commands import launch


@pytest.mark.long
def test_the_benchmark_prints_its_ratios():
    status, output = launch([sys.executable, "-m", "megatron_npu", "bench", "pipeline", "--model=tiny", "--rounds=1"])
    assert status == 0 and re.search(
        r"DualPipeV's step time over the prediction: \d+\.\d\dx\n4 tensors .*: \d+\.\d\dx", output
    ), output
