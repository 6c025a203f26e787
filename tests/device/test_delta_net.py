"""DeltaNet on the simulated NPU, which refuses every op that a real one would leave to its AI CPU or to the host."""

import pytest

from tests.core.transformer.delta_net.test_commands import CP, PACKED
from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.test_simulated import train_here
from tests.launcher import run_on_ranks
from tests.training.commands import TP, figures

pytestmark = MARKS
RUN = f"{PACKED} {KERNELS} --use-cpu-initialization --num-layers 2 --global-batch-size 2 --kv-channels 16"
LAUNCHES = [f"{RUN} {TP}", f"{RUN} {CP} --bf16 --linear-num-key-heads 1"]


def test_trainings_equal_the_cpus(tmp_path_factory):
    npu, launches = Simulation(tmp_path_factory), [("pretrain", flags) for flags in LAUNCHES]
    sides = npu.run_on_ranks(2, train_here, launches), run_on_ranks(2, train_here, launches)
    for index, flags in enumerate(LAUNCHES):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in sides)
        assert actual == pytest.approx(expected, rel=2e-2 if "--bf16" in flags else 1e-4), flags
    assert not npu.fallbacks
