import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.launcher import close_pools

os.environ["MEGATRON_NPU_DEVICE"] = "cpu"
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, a gloo thread that preempts its rank spins on a lock which that rank holds.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _rank_pools():
    yield
    close_pools()


@pytest.fixture
def reference_dir():
    """Cases recorded from Megatron Core 0.12.1, in the subfolders `models` and `data`."""
    if not (folder := os.environ.get("MEGATRON_NPU_REFERENCE_DIR")):
        pytest.skip("MEGATRON_NPU_REFERENCE_DIR is not set")
    return Path(folder)
