"""Measures how much of each tolerance rounding takes up: `python -m tests.rounding [pytest's arguments]`.

It runs the tests once for each set of vector instructions, since each sums in another order, and prints the largest
error that every call of `assert_close` met. It fails where a tolerance is less than MARGIN times that error.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_npu.core.runtime import collectives

MARGIN = 4
ROOT = Path(__file__).parents[1]
_LOG = "MEGATRON_NPU_ROUNDING_LOG"
_PLUMBING = ("record", "assert_")  # how the names of the functions between a test and `record` begin
_INSTRUCTIONS = {
    "native": {},
    "AVX2": {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    "scalar": {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"},
}
_TESTS = [
    "tests/core/models/test_training_equivalence.py",
    "tests/core/test_context_parallel.py",
    "tests/core/transformer/latent/test_layouts.py",
    "tests/core/transformer/moe/test_layer.py",
    "tests/core/optimizer/test_distributed.py",
    "tests/core/pipeline_parallel/test_gpt.py",
]


class _Widened(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        wide = {name: torch.float64 if value is torch.float32 else value for name, value in (kwargs or {}).items()}
        if torch.get_default_dtype() is torch.float32:  # transformers sets it while it builds a model
            torch.set_default_dtype(torch.float64)
        if wide.get("grad_scale") is not None:  # the fused AdamW takes it in fp32 alone
            torch._foreach_div_(args[1], wide.pop("grad_scale"))
        return func(*args, **wide)


@contextlib.contextmanager
def in_float64():
    """Code that asks for fp32, by name or by default, gets float64, which rounds 5e8 times more finely."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        # HCCL reduces no float64, so the package refuses it on every device.
        with _Widened(), mock.patch.object(collectives, "_REDUCIBLE", (*collectives._REDUCIBLE, torch.float64)):
            yield
    finally:
        torch.set_default_dtype(before)


def record(error, tolerance):
    """While this command runs, notes a comparison under the line of the test that asked for it."""
    if (log := os.environ.get(_LOG)) and tolerance:
        caller = next(frame for frame in traceback.extract_stack()[::-1] if not frame.name.startswith(_PLUMBING))
        with open(log, "a") as file:
            file.write(
                json.dumps([f"{os.path.relpath(caller.filename, ROOT)}:{caller.lineno}", tolerance, error]) + "\n"
            )


def largest_errors(instructions, arguments):
    """Whether the tests passed, and the largest error for each line and tolerance."""
    errors = {}
    with tempfile.NamedTemporaryFile("r") as log:
        environment = os.environ | instructions | {_LOG: log.name}
        status = subprocess.run([sys.executable, "-m", "pytest", *arguments], env=environment, cwd=ROOT).returncode
        for line, tolerance, error in map(json.loads, log):
            errors[line, tolerance] = max(error, errors.get((line, tolerance), 0))
    return status == 0, errors


def main(arguments):
    passed, runs = zip(*(largest_errors(each, arguments or _TESTS) for each in _INSTRUCTIONS.values()), strict=True)
    rows = {key: [run.get(key, 0) for run in runs] for run in runs for key in run}
    margins = {key: key[1] / max(*errors, 1e-30) for key, errors in rows.items()}
    print(f"{'line':<48}" + "".join(f"{name:>10}" for name in [*_INSTRUCTIONS, "tolerance", "margin"]))
    for key in sorted(rows, key=margins.get):
        print(f"{key[0]:<48}" + "".join(f"{each:>10.1e}" for each in [*rows[key], key[1]]) + f"{margins[key]:>10.3g}")
    return 0 if all(passed) and min(margins.values(), default=0) >= MARGIN else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
