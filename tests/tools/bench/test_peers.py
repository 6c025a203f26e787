"""The peers do the work that we do."""

import dataclasses

import pytest
import torch

from megatron_npu.tools.bench.peer_trainer import Peer, PeerTrainer
from megatron_npu.tools.bench.trainers import LEARNING_RATE, OurTrainer
from megatron_npu.tools.bench.workloads import WORKLOADS
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.run import Run
from tests.launcher import run_on_ranks

pytest.importorskip("transformers")
TINY = WORKLOADS["tiny"]


def sizes_of_both_models():
    ours, theirs = (
        OurTrainer(TINY, torch.float32).engine.model[0],
        PeerTrainer(TINY, Peer("eager", "fp32")).weights.model,
    )
    return [sum(param.numel() for param in model.parameters()) for model in (ours, theirs)]


def test_both_sides_train_a_model_of_the_same_size():
    ((ours, theirs),) = run_on_ranks(1, sizes_of_both_models)
    assert ours == theirs


def test_outside_benchmarks_find_the_engine_under_its_short_name():
    assert Run is MegatronEngine


def gradient_norms(precision):
    trainer = PeerTrainer(TINY, Peer("eager", precision))
    return [trainer.step()[1] for _ in range(2)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp32 masters", 1e-2), ("pure bf16", 2e-2)])
def test_two_ranks_get_the_gradients_of_one_in_fp32(precision, tolerance):
    (expected,) = run_on_ranks(1, gradient_norms, "fp32")
    first, second = run_on_ranks(2, gradient_norms, precision)
    assert first == second == pytest.approx(expected, rel=tolerance)


def check_master_weights():
    trainer = PeerTrainer(TINY, Peer("eager", "fp32 masters"))
    masters, weights = trainer.weights.trained, list(trainer.weights.model.parameters())
    first = masters[-1].clone()
    trainer.step()
    assert float((masters[-1] - first).abs().median()) == pytest.approx(LEARNING_RATE, rel=0.05), "too small for bf16"
    trainer.optimizer.param_groups[0]["lr"] = 0.1
    trainer.step()
    for master, weight in zip(masters, weights, strict=True):
        assert {master.dtype, master.grad.dtype, trainer.optimizer.state[master]["exp_avg"].dtype} == {torch.float32}
        assert weight.dtype == torch.bfloat16 and torch.equal(weight, master.bfloat16())


def test_masters_keep_small_updates_and_the_model_follows_them():
    run_on_ranks(1, check_master_weights)


def step_from_nan():
    trainer = PeerTrainer(dataclasses.replace(TINY, micro_batches=1), Peer("eager", "fp32"))
    trainer.weights.trained[-1].data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="its loss is nan"):
        trainer.step()


def test_a_peer_that_diverges_fails():
    run_on_ranks(1, step_from_nan)
