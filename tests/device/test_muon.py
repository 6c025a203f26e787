"""Muon on the simulated NPU, which refuses every op that a real one would leave to its AI CPU or to the host."""

import pytest

from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.test_simulated import train_here
from tests.launcher import run_on_ranks
from tests.training.commands import EP, FAST, MOE, TP, figures

pytestmark = MARKS
MUON = f"{MOE} {KERNELS} --train-iters 3 --use-cpu-initialization --optimizer muon --muon-extra-scale-factor 0.2"
LAUNCHES = [
    f"{MUON} {TP} --muon-fp32-matmul-prec highest --muon-nesterov",
    f"{MUON} {FAST} --muon-fp32-matmul-prec highest --optimizer dist_muon --swap-optimizer",
    f"{MUON} {EP} {FAST} --bf16 --optimizer dist_muon --reuse-fp32-param --overlap-grad-reduce --overlap-param-gather",
    f"{MUON} --bf16 --o2-optimizer --o2-gradient --muon-nesterov",
]


def test_trainings_equal_the_cpus(tmp_path_factory):
    npu, launches = Simulation(tmp_path_factory), [("pretrain", flags) for flags in LAUNCHES]
    sides = npu.run_on_ranks(2, train_here, launches), run_on_ranks(2, train_here, launches)
    for index, flags in enumerate(LAUNCHES):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in sides)
        assert actual == pytest.approx(expected, rel=2e-2 if "--bf16" in flags else 1e-4), flags
    assert not npu.fallbacks
