"""Starts processes on a simulated device that torch calls `npu`. The first of them compiles it.

The device refuses float64, ops that mix its tensors with the host's, and what a real one would leave to its AI CPU or
to the host. Its `hccl` refuses what HCCL lacks, and its fresh memory holds NaN. It shows nothing about streams, nor
about the real kernels' results.
"""

import collections
import json
import os
import pickle
import shutil
import sys

import pytest
import torch

from tests.core.ops.npu.harness import needs_wheel
from tests.training.commands import ROOT, free_port, launch

MARKS = [
    pytest.mark.slow,
    needs_wheel,
    pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="it needs c++ and ninja"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="device.cpp is written for torch 2.13"),
]
_FOLDER = ROOT / "tests/device/simulated"


class Simulation:
    """`calls` and `fallbacks` add up Ascend's kernels, and the ops that passed one by, over all that it has run."""

    def __init__(self, tmp_path_factory):
        self.built = os.environ.get("TORCH_EXTENSIONS_DIR") or tmp_path_factory.getbasetemp() / "simulated_npu"
        self.folder = tmp_path_factory.mktemp("simulation")
        self.calls, self.fallbacks = collections.Counter(), set()

    def launch(self, command, **environment):
        """The output of a command that must succeed."""
        environment |= {"MEGATRON_NPU_DEVICE": "npu", "PYTHONPATH": f"{_FOLDER}{os.pathsep}{ROOT}"}
        environment |= {"TORCH_EXTENSIONS_DIR": str(self.built), "SIMULATED_NPU_RECORDS": str(self.folder)}
        status, output = launch(command, timeout=1500, **environment)
        assert status == 0, output
        for path in self.folder.glob("*.calls"):
            record = json.loads(path.read_text())
            self.calls.update(record["calls"])
            self.fallbacks.update(record["fallbacks"])
            path.unlink()
        return output

    def run_on_ranks(self, ranks, function, *args):
        (self.folder / "call").write_bytes(pickle.dumps((function, args)))
        job = f"-m torch.distributed.run --master-addr=127.0.0.1 --master-port={free_port()} --nproc-per-node={ranks}"
        self.launch([sys.executable, *job.split(), str(_FOLDER / "run_function.py"), str(self.folder)])
        return [pickle.loads((self.folder / str(rank)).read_bytes()) for rank in range(ranks)]
