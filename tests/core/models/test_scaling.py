"""Ten times the size costs no more than its arithmetic: counted here, and timed by `bench scaling`."""

import dataclasses

import pytest
import torch

from megatron_npu.tools.bench.trainers import OurTrainer
from megatron_npu.tools.bench.workloads import WORKLOADS
from tests.counting import watching
from tests.launcher import run_on_ranks

BASE = dataclasses.replace(WORKLOADS["tiny"], length=128, micro_batch=1, micro_batches=2, vocabulary=128)


def counts(changes):
    trainer = OurTrainer(dataclasses.replace(BASE, **changes), torch.float32)
    trainer.step()
    with watching() as activity:
        trainer.step()
    return {
        "ops": len(activity.order),
        "syncs": len(activity.syncs),
        "allocated": sum(activity.allocations),
        "largest": max(activity.allocations),
    }


@pytest.mark.parametrize(
    ("size", "most"),
    [
        ("length", {"ops": 1.05, "syncs": 1, "allocated": 10, "largest": 10}),
        ("experts", {"ops": 10, "syncs": 1, "allocated": 2, "largest": 1}),
        ("micro_batches", {"ops": 10, "syncs": 10, "allocated": 10, "largest": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tenfold_size(size, most):
    base, tenfold = (run_on_ranks(2, counts, changes)[0] for changes in ({}, {size: 10 * getattr(BASE, size)}))
    ratios = {name: tenfold[name] / base[name] for name in most}
    assert all(ratios[name] <= most[name] for name in most), ratios
