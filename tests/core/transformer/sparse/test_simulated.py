"""Sparse attention on the simulated NPU: in plain torch, and in Ascend's kernels."""

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.ops.cases import TOLERANCES
from megatron_npu.core.ops.sparse_cases import SPARSE_CASES
from megatron_npu.core.transformer.indexer import LOSS
from tests.core.ops.npu.sparse_kernels import KERNELS
from tests.core.transformer.sparse.test_commands import FUSED, SPARSE
from tests.device.simulation import MARKS, Simulation
from tests.device.test_simulated import train_here
from tests.launcher import run_on_ranks
from tests.training.commands import TP, figures, logged_steps
from tests.training.tasks.comparison import CP

pytestmark = MARKS


def simulated(launches):
    errors = [case.error(device.current_device(), torch.bfloat16) for case in SPARSE_CASES]
    return max(errors), train_here(launches)


def test_trainings_on_the_simulated_npu_equal_the_cpus(tmp_path_factory):
    run = f"{SPARSE} --use-cpu-initialization --global-batch-size 2 --lr 1e-4"
    sizes = """--kv-lora-rank 512 --qk-pos-emb-head-dim 64 --num-attention-heads 32 --index-n-heads 32
        --index-head-dim 128 --index-topk 1024 --index-topk-freq 2 --index-skip-topk-offset 1"""
    launches = [("pretrain", f"{run} {CP} --fix-sub-seq-length 7"), ("pretrain", f"{run} {TP} {sizes} {FUSED} --bf16")]
    npu = Simulation(tmp_path_factory)
    error, logs = npu.run_on_ranks(2, simulated, launches)[-1]
    assert error < TOLERANCES[torch.bfloat16] and all(npu.calls[name] > 2 for name in KERNELS) and not npu.fallbacks
    for actual, expected, tolerance in zip(logs, run_on_ranks(2, train_here, launches)[-1], (1e-4, 2e-2), strict=True):
        assert figures(actual) == pytest.approx(figures(expected), rel=tolerance)
        assert logged_steps(actual)[2][LOSS] == pytest.approx(logged_steps(expected)[2][LOSS], rel=10 * tolerance)
