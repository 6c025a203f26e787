"""Each family on the simulated NPU, which refuses every op that a real one would leave to its AI CPU or to the host."""

import dataclasses

import pytest

from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.test_simulated import train_here
from tests.launcher import run_on_ranks
from tests.training.commands import figures
from tests.training.hugging_face.families.test_families import CASES
from tests.training.lora.runs import RUN

pytestmark = MARKS


@pytest.mark.slow
def test_trainings_from_a_folder_equal_the_cpus(tmp_path_factory):
    npu, root, launches = Simulation(tmp_path_factory), tmp_path_factory.mktemp("families"), {}
    for name, case in CASES.items():
        if not case.is_slow:
            dataclasses.replace(case, config=case.config | case.for_kernels).random_model().save_pretrained(root / name)
            flags = f"{RUN} {KERNELS} --load {root / name} --train-iters 2 --global-batch-size 2 --lr 1e-4"
            launches[name] = "pretrain", f"{flags} {case.flags}"
    (actual,), (expected,) = (run(1, train_here, list(launches.values())) for run in (npu.run_on_ranks, run_on_ranks))
    for name, on_npu, on_cpu in zip(launches, actual, expected, strict=True):
        assert figures(on_npu) == pytest.approx(figures(on_cpu), rel=1e-3), name
    assert not npu.fallbacks
