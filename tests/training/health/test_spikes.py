"""A spike is warned of, skipped or rolled back, alike on all ranks and across a resume."""

import functools
import json
import math
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.ops.counting import counted
from megatron_npu.errors import UserError
from megatron_npu.training import gpt
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from megatron_npu.training.flags.monitoring import HealthFlags
from megatron_npu.training.global_vars import get_args
from megatron_npu.training.health.spikes import RecentValues, SpikeGuard
from tests.core.datasets.corpora import write_corpus
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import build_run, metrics, saved, train_with
from tests.training.commands import BASE, DENSE, EP, MOE, figures, logged_steps, pretrain_on, refusal_on
from tests.training.engines.fsdp2 import commands as fsdp2

PP = "--pipeline-model-parallel-size 2"
BIASED = f"{MOE} {EP} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"


@given(st.integers(0, 1000), st.floats(0.001, 0.3), st.floats(0, 0.05))
def test_noise_on_a_falling_curve_is_no_spike_and_a_leap_is(seed, noise, fall):
    recent, random = RecentValues(1.3), np.random.RandomState(seed)
    for step in range(200):
        level = 2 + 8 * math.exp(-fall * step)
        assert step < 30 or level * math.exp(3 * noise) < recent.limit() < level * 2 * math.exp(12 * noise)
        recent.add(level * math.exp(noise * random.randn()))


def test_noise_that_grows_from_nothing_as_in_dpo_is_no_spike():
    for seed in range(4):
        recent, random = RecentValues(1.3), np.random.RandomState(seed)
        for step in range(200):
            margins = min(step / 150, 1) ** 2 * (1 + 1.3 * random.randn(4)) + 0.01 * random.randn(4)
            loss = np.logaddexp(0, -margins).mean()
            assert loss < recent.limit()
            recent.add(loss)


def test_the_curve_of_the_example_has_no_spike_until_one_is_planted():
    # From `examples/pretrain_moe_npu.sh --log-interval 1`. A live run's norms depend on how its CPU rounds.
    curve = json.loads(Path(__file__).with_name("example_curve.json").read_bytes())
    guard, steps = SpikeGuard(HealthFlags()), list(zip(curve["lm loss"], curve["grad norm"], strict=True))
    assert not any(guard.judge(loss, norm, step, 0) for step, (loss, norm) in enumerate(steps))
    loss, norm = steps[-1]
    assert guard.judge(2 * loss, norm, len(steps), 0).startswith("the loss is")
    assert guard.judge(loss, 10 * norm, len(steps) + 1, 0).startswith("the gradient norm is")


def spiking(iterations, data_iterator, model):
    output, loss_func = gpt.forward_step(data_iterator, model)
    is_bad = get_args().curr_iteration + 1 in iterations and model.training
    return output, (lambda losses: loss_func(1000 * losses)) if is_bad else loss_func


def run_with_spikes(flags, iterations, after_step=None):
    outputs, errors = zip(*run_on_ranks(2, train_with, flags, after_step, functools.partial(spiking, iterations)))  # noqa: B905
    assert len(set(errors)) == 1
    return "".join(outputs), errors[0]


def test_by_default_a_spike_is_applied_and_its_documents_are_named(tmp_path):
    # Each token is the number of its document, and a sample is cut from two of them.
    a, b = (
        write_corpus(tmp_path / name, [[first + n] * 16 for n in range(30)]) for name, first in (("a", 0), ("b", 30))
    )
    flags = f"{BASE} --data-path 1 {a} 1 {b} --split 1 --train-iters 13 --lr 1e-4 --save {tmp_path}/run"
    log, _ = run_with_spikes(f"{flags} {PP}", [12])
    assert re.findall(r"iteration (\d+) \| spike: the loss is 3\d{3}\.\d+ after about 3\..* was applied", log) == ["12"]
    assert f"samples 88 to 95, from {a} (documents " in log
    (event,) = (entry for entry in metrics(tmp_path / "run" / "metrics.jsonl") if "event" in entry)
    (tokens,) = run_on_ranks(1, _tokens_of, flags, range(88, 96))
    assert event["documents"] == {a: [t for t in tokens if t < 30], b: [t - 30 for t in tokens if t >= 30]}


def _tokens_of(flags, numbers):
    samples = map(build_run(flags).datasets["train"].__getitem__, numbers)
    return torch.cat([sample[name] for sample in samples for name in ("tokens", "labels")]).unique().tolist()


@pytest.mark.parametrize("layout", [BIASED, f"{DENSE} {PP} --no-check-for-nan-in-loss-and-grad"], ids=["ep", "pp"])
def test_a_skipped_spike_leaves_no_trace_also_just_after_a_resume(layout, tmp_path):
    flags = f"{layout} --train-iters 14"
    run_with_spikes(f"{flags} --on-spike skip --save {tmp_path} --exit-interval 11", [12])
    log, _ = run_with_spikes(f"{flags} --on-spike skip --save {tmp_path}", [12])
    assert "iteration 12 | spike" in log and logged_steps(log)[12]["number of skipped iterations"] == 1
    assert figures(log, after=12) == figures(pretrain_on(2, f"{flags} --iterations-to-skip 12"), after=12)


def harm_at_step_13(kill_at, run):
    """As a bad batch would: only if that step is run."""
    if run.progress.iteration == 13 and not run.spikes.rollbacks:
        for param in run.model[0].parameters():
            param.data.mul_(30)
        run.optimizer.reload_model_params()
    if run.progress.iteration == kill_at and run.spikes.rollbacks:
        raise UserError("killed")


@pytest.mark.long
def test_a_lasting_spike_is_rolled_back_and_the_decision_survives_a_kill(tmp_path):
    flags = f"{BIASED} --train-iters 18 --hidden-dropout 0.1 --eval-interval 6 --eval-iters 1"
    guarded = f"{flags} --on-spike rollback --spike-patience 2 --save-interval 1 --keep-last-n-checkpoints 3 --save"
    board = f"--tensorboard-dir {tmp_path}/board"
    log, error = run_with_spikes(f"{board} {guarded} {tmp_path}/whole", [], functools.partial(harm_at_step_13, None))
    assert (
        error is None and "back at iteration 12 (rollback 1 of at most 3). It will pass over samples 96 to 119" in log
    )
    pretrain_on(2, f"{flags} --iterations-to-skip 13 14 15 --save {tmp_path}/listed")
    whole = metrics(tmp_path / "whole" / "metrics.jsonl")
    assert [entry["event"] for entry in whole if "event" in entry] == ["rollback"]
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rates = (
        events.EventAccumulator(str(tmp_path / "board"), purge_orphaned_data=False).Reload().Scalars("learning-rate")
    )
    assert [event.step for event in rates] == list(range(1, 19))
    assert [entry for entry in whole if "event" not in entry] == metrics(tmp_path / "listed" / "metrics.jsonl")

    assert run_with_spikes(f"{guarded} {tmp_path}/cut", [], functools.partial(harm_at_step_13, 13))[1] == "killed"
    assert saved(tmp_path / "cut") == (12, [11, 12])
    assert "as a rollback has decided" in pretrain_on(2, f"{guarded} {tmp_path}/cut")
    assert metrics(tmp_path / "cut" / "metrics.jsonl") == whole


def test_spikes_that_do_not_end_stop_the_run(tmp_path):
    flags = f"{DENSE} --train-iters 30 --spike-patience 2"
    assert "resume with --on-spike rollback" in run_with_spikes(f"{flags} --on-spike skip", range(12, 30))[1]
    log, error = run_with_spikes(f"{flags} --on-spike rollback --max-rollbacks 1 --save {tmp_path}", range(13, 30))
    assert "back at iteration 0" in log and "already gone back 1 times" in error
    assert metrics(tmp_path / "metrics.jsonl")[-1]["event"] == "stop"
    assert "give --save" in refusal_on(1, f"{flags} --on-spike rollback")


def _fsdp2_with_harm(flags):
    step = Fsdp2Engine.train_step

    def harmful(engine):
        result = step(engine)
        if engine.progress.iteration == 13 and not result.is_skipped:
            for param in engine.parallel.parameters():
                param.data.mul_(30)
        return result

    with mock.patch.object(Fsdp2Engine, "train_step", harmful):
        return fsdp2._train(flags)


def test_fsdp2_rolls_back_too(tmp_path):
    fsdp2.write_model(tmp_path / "model", "llama"), fsdp2.write_records(tmp_path / "data.jsonl")
    flags = f"""{fsdp2.BASE} --model.model_name_or_path {tmp_path}/model --data.dataset {tmp_path}/data.jsonl
        --training.stage pt --data.cutoff_len 8 --training.max_steps 17 --training.save_steps 11 --parallel.fsdp_size 2
        --training.save_hf_weights false --training.log_params_norm --training.output_dir {tmp_path}"""
    run_on_ranks(2, _fsdp2_with_harm, f"{flags}/a --training.on_spike rollback --training.spike_patience 2")
    run_on_ranks(2, _fsdp2_with_harm, f"{flags}/b --training.iterations_to_skip 13 14 15")
    guarded, listed = (metrics(tmp_path / name / "checkpoints" / "metrics.jsonl") for name in "ab")
    assert guarded.pop(11)["event"] == "rollback" and guarded == listed
    assert json.loads((tmp_path / "a" / "checkpoints" / "rollbacks.json").read_text()) == [{"first": 48, "end": 60}]


def _step_counts(flags):
    run = build_run(flags)
    run.train_step()
    with counted() as counts:
        run.train_step()
    return len(counts.syncs), sum("allreduce" in name for name in counts.launches)


def test_watching_for_spikes_adds_no_host_sync_or_collective():
    for flags in (DENSE, f"{DENSE} --no-check-for-nan-in-loss-and-grad"):
        assert run_on_ranks(2, _step_counts, flags) == run_on_ranks(2, _step_counts, f"{flags} --on-spike ignore")


def test_in_fp16_a_bad_loss_is_a_spike_and_an_overflow_alone_is_none():
    guard = SpikeGuard(HealthFlags(on_spike="skip", spike_patience=2))
    assert guard.norm_limit(math.inf) == guard.norm_limit(math.nan) == -math.inf
    for step in range(10):
        guard.judge(2.0, 1.0, step + 1, 8 * step)
    before = guard.state()
    assert guard.judge(2.0, None, 11, 80) is None and guard.state() == before
    assert guard.judge(2000.0, None, 12, 88) == "the loss is 2000 after about 2"
    assert guard.judge(math.nan, None, 13, 96) == "the loss is nan"
    assert guard.is_lasting and guard.last_applied == (10, 72)


def test_a_save_that_falls_on_a_spike_follows_the_next_step(tmp_path):
    run_with_spikes(f"{DENSE} --train-iters 15 --on-spike skip --save {tmp_path} --save-interval 12", [12])
    assert saved(tmp_path) == (15, [13, 15])


@pytest.mark.slow
def test_a_rollback_says_if_no_checkpoint_is_old_enough(tmp_path):
    flags = f"{DENSE} --train-iters 16 --on-spike rollback --spike-patience 1 --max-rollbacks 1 --save {tmp_path}"
    log, error = run_with_spikes(
        f"{flags} --save-interval 13 --keep-last-n-checkpoints 1", [], functools.partial(harm_at_step_13, None)
    )
    assert "No checkpoint is from before iteration 13" in log and "already gone back" in error
