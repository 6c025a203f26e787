"""Paired passes on the simulated NPU, whose current device belongs to a thread as a real one's does."""

import pytest

from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.test_simulated import train_here
from tests.launcher import run_on_ranks
from tests.training.commands import EP, MOE, figures
from tests.training.test_large_runs import MUON, RING, SWAPPED

pytestmark = MARKS
MODEL = f"{MOE} {KERNELS} {EP} --micro-batch-size 1 --train-iters 2 --use-cpu-initialization --n-shared-experts 1"
LAUNCHES = [
    f"{MODEL} --bf16 --moe-zero-memory level0 --use-distributed-optimizer --overlap-grad-reduce --timing-log-level 1",
    f"{MODEL} --mtp-num-layers 1 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
]


def launches(flag, count):
    return [("pretrain", f"{flags} {flag}") for flags in LAUNCHES[:count]]


def test_paired_training_equals_the_cpus_without_pairs_and_nothing_falls_back(tmp_path_factory):
    npu = Simulation(tmp_path_factory)
    npu.run_on_ranks(2, train_here, launches("--moe-fb-overlap", 1))
    assert "npu_grouped_matmul" in npu.calls and not npu.fallbacks  # some of Ascend's kernels take only 16 bits
    simulated = npu.run_on_ranks(2, train_here, launches("--moe-fb-overlap", 2))
    on_the_cpu = run_on_ranks(2, train_here, launches("--moe-alltoall-overlap-comm", 2))
    for index, tolerance in enumerate((2e-2, 1e-4)):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in (simulated, on_the_cpu))
        assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_pairs_with_the_ring_offload_and_muon(tmp_path_factory):
    npu, flags = Simulation(tmp_path_factory), f"{MODEL} --bf16 {RING} {MUON}"
    simulated = npu.run_on_ranks(2, train_here, [("pretrain", f"{flags} --moe-fb-overlap {SWAPPED}")])
    assert npu.calls and not npu.fallbacks
    on_the_cpu = run_on_ranks(2, train_here, [("pretrain", f"{flags} --moe-alltoall-overlap-comm")])
    actual, expected = (figures("".join(log for (log,) in side)) for side in (simulated, on_the_cpu))
    assert actual == pytest.approx(expected, rel=2e-2)
