"""Packed and padded batches on the simulated NPU: in Ascend's kernels, off its AI CPU, and with the CPU's results."""

import contextlib
import io

import pytest

from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.training import train
from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.launcher import run_on_ranks
from tests.training.commands import EP, OVERLAP, TP, figures
from tests.training.tasks.comparison import CP, PER_TOKEN, VARIABLE
from tests.training.tasks.records import Rows, random_records
from tests.training.tasks.test_packing import BALANCING, MODEL

pytestmark = MARKS


def logs():
    records = random_records([(3, 2), (5, 3), (6, 5), (2, 0)], 60)
    common = f"{MODEL} {KERNELS} {BALANCING['seq_aux_loss']} --global-batch-size 2 --use-cpu-initialization"
    found = []
    for flags in (f"{EP} {OVERLAP} {VARIABLE} --bf16", f"{TP} {PER_TOKEN}", CP):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            args = initialize_megatron(argv=f"{common} {flags} --num-workers 0".split())
            train(MegatronEngine.for_task(args, Rows([records[:3], records[3:]])))
        found.append(output.getvalue())
    return found


def test_padded_batches_stay_in_ascends_kernels(tmp_path_factory):
    npu = Simulation(tmp_path_factory)
    sides = npu.run_on_ranks(2, logs), run_on_ranks(2, logs)
    assert {"npu_moe_token_permute", "npu_moe_token_unpermute", "npu_fusion_attention"} <= set(npu.calls)
    assert not [op for op in npu.fallbacks if "The loss" not in str(op)]  # whose kernel takes only bf16
    for index, tolerance in enumerate([2e-2, 1e-4, 1e-4]):
        actual, expected = (figures("".join(each[index] for each in side)) for side in sides)
        assert actual == pytest.approx(expected, rel=tolerance)
