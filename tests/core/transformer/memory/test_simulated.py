"""Offload on the simulated NPU, where a tensor that is left on the host is an error."""

from unittest import mock

import pytest

from megatron_npu.core import device
from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.test_simulated import LATENT
from tests.training import commands
from tests.training.commands import EP, MOE, OVERLAP, TP, figures, pretrain_on

pytestmark = MARKS
MODEL = f"{MOE} --num-layers 4 --train-iters 2 --use-cpu-initialization"
VIRTUAL = "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2"
MLA = f"{MODEL.replace('--group-query-attention', '')} {LATENT} --v-head-dim 12"
LAUNCHES = [
    (f"{MODEL} {TP}", "--swap-attention --recompute-num-layers 2 --recompute-norm"),
    (f"{MODEL} {VIRTUAL}", "--swap-attention --recompute-num-layers 1 --recompute-in-advance --recompute-in-bubble"),
    (MODEL, "--recompute-granularity full --recompute-method block --recompute-num-layers 3 --swap-layer-input"),
    (
        f"{MLA} {EP} {OVERLAP} --mtp-num-layers 1",
        "--mla-swap-core-attn-out --fine-grained-activation-offloading --offload-modules expert_fc1 moe_act mlp_norm",
    ),
]


def train_and_count(flags):
    ways, side_copy = set(), device.SideCopy

    def copy(target, source):
        ways.add((target.device.type, source.device.type))
        return side_copy(target, source)

    with mock.patch.object(device, "SideCopy", copy):
        log = commands._train(flags)
    assert isinstance(log, str), log
    return log, ways


def train_all(launches):
    return list(map(train_and_count, launches))


def test_offload_equals_plain_training_on_the_cpu_with_no_fallback(tmp_path_factory):
    npu = Simulation(tmp_path_factory)
    launches = [f"{model} {KERNELS} {memory} --offload-min-bytes 0" for model, memory in LAUNCHES]
    by_launch = zip(*npu.run_on_ranks(2, train_all, launches), strict=True)
    assert npu.calls and not npu.fallbacks
    for (model, memory), results in zip(LAUNCHES, by_launch, strict=True):
        logs, ways = zip(*results, strict=True)
        assert figures("".join(logs)) == pytest.approx(figures(pretrain_on(2, f"{model} {KERNELS}")), rel=1e-4), memory
        assert all(each == {("cpu", "npu"), ("npu", "cpu")} for each in ways), memory
