"""The kernels compile for an A100 and an H100, with the tensor cores and no atomic add."""

import json
import sys

import pytest

from tests.core.ops.triton.harness import FOLDER, needs_triton
from tests.core.ops.triton.test_training import EVERY_KERNEL
from tests.training.commands import ROOT, launch

pytestmark = needs_triton


@pytest.mark.long
def test_each_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    command = [sys.executable, "-m", "tests.core.ops.triton.compile_for", "80", "90"]
    status, output = launch(command, timeout=600, PYTHONPATH=f"{FOLDER}:{ROOT}", TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0, output
    runs = json.loads(output.splitlines()[-1])
    for card, product in [("sm_80", "mma.sync"), ("sm_90", "wgmma")]:
        assert set(runs[card]) == EVERY_KERNEL
        for name in ("grouped_matmul", "grouped_weight_grad"):
            assert {product, "cp.async"} <= set(runs[card][name]["instructions"])
    for facts in (facts for run in runs.values() for facts in run.values()):
        assert facts["shared"] <= 99 * 1024  # the least that a card from the A100 on has
        assert "atom." not in facts["instructions"]  # whose order would differ from run to run
