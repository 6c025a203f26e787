"""Runs a function on gloo ranks whose kernels are Triton's, under its interpreter."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.launcher import run_on_ranks

# Off sys.path, so that the rest of the suite runs as it does for those who have no Triton.
FOLDER = Path(os.environ.get("MEGATRON_NPU_TRITON_DIR") or Path(__file__).parents[4] / ".venv" / "triton")
needs_triton = pytest.mark.skipif(
    not ((FOLDER / "triton").is_dir() or importlib.util.find_spec("triton")),
    reason=f"Triton is missing; run `pip install --no-deps --target {FOLDER} triton==3.7.1`",
)


def _without_fallback(function, *args, **kwargs):
    from megatron_npu.core.ops.fallback import fallbacks

    before, result = fallbacks(), function(*args, **kwargs)
    assert not fallbacks() - before
    return result


def interpreted(world_size, function, *args, **kwargs):
    """Fails if any op has passed its kernel by."""
    environment = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(FOLDER)}
    return run_on_ranks(world_size, _without_fallback, function, *args, environment=environment, timeout=300, **kwargs)
