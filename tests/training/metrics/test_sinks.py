"""The metrics file, TensorBoard and Weights & Biases each hold every step once, and the `--log-*` figures are right."""

import functools
import json
import math
import os
import struct
import sys
from argparse import Namespace

import pytest
import torch

from megatron_npu.errors import ConfigError
from megatron_npu.training.metrics import weights_and_biases
from megatron_npu.training.metrics.metrics_file import MetricsFile
from megatron_npu.training.metrics.record import Record
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import build_run, kill_after, metrics, train_with
from tests.training.commands import DENSE, EP, MOE, TP, free_port, logged_steps, pretrain_on, refusal_on


def test_a_killed_run_ends_with_the_unbroken_runs_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = f"""{MOE} {EP} --train-iters 8 --log-interval 2 --eval-interval 4 --eval-iters 1 --hidden-dropout 0.1
        --moe-expert-capacity-factor 1 --moe-per-layer-logging --save"""
    log = pretrain_on(2, f"{run} {tmp_path}/plain")
    pretrain_on(2, f"{run} {tmp_path}/whole --save-interval 3")
    flags = f"{run} {tmp_path}/cut --save-interval 3 --tensorboard-dir {tmp_path}/board"
    run_on_ranks(2, train_with, flags, functools.partial(kill_after, 6))
    with (path := tmp_path / "cut" / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 6, "lm lo')
    pretrain_on(2, flags)

    whole = metrics(tmp_path / "whole" / "metrics.jsonl")
    assert metrics(path) == whole and [entry["iteration"] for entry in whole] == [2, 4, 4, 6, 8, 8, 8, 8]
    for entry, without_saves in zip(whole, metrics(tmp_path / "plain" / "metrics.jsonl"), strict=True):
        assert entry == pytest.approx(without_saves, rel=1e-5)
    first = json.loads(path.read_text().splitlines()[0])
    assert logged_steps(log)[2].keys() <= first.keys()
    assert first["z_loss"] == pytest.approx((first["moe/z_loss_layer_0"] + first["moe/z_loss_layer_1"]) / 2)
    assert path.with_name("metrics.jsonl.discarded").read_text().startswith('{"iteration": 4, "consumed')

    board = events.EventAccumulator(str(tmp_path / "board"), purge_orphaned_data=False).Reload()
    for tag in ("lm loss", "grad-norm", "learning-rate", "iteration-time"):
        assert [event.step for event in board.Scalars(tag)] == [2, 4, 6, 8]
    assert [event.step for event in board.Scalars("lm loss vs samples")] == [16, 32, 48, 64]
    assert [event.step for event in board.Scalars("lm loss validation")] == [4, 8]
    pretrain_on(2, flags)  # a finished run only evaluates again
    assert metrics(path) == whole


def test_another_kind_of_file_is_refused_and_left_alone(tmp_path):
    (corpus := tmp_path / "metrics.jsonl").write_text('{"text": "mine"}\n')
    assert "holds something else than metrics" in refusal_on(2, f"{DENSE} --metrics-file {corpus}")
    assert "is another program's" in pretrain_on(1, f"{DENSE} --train-iters 1 --save {tmp_path}")
    assert corpus.read_text() == '{"text": "mine"}\n'
    with pytest.raises(ConfigError, match="cannot be written"):
        MetricsFile(corpus / "below")


def test_figures_that_are_not_finite_leave_the_file_json(tmp_path):
    (file := MetricsFile(tmp_path / "m")).write(Record(1, 8, {"grad norm": math.inf}))
    assert file.path.read_text() == '{"iteration": 1, "grad norm": "inf"}\n'
    assert next(file.records()).figures == {"grad norm": math.inf}


def _plain_figures(flags):
    run = build_run(flags)
    run.train_step()
    params = list(run.model[0].parameters())
    zeros = sum(int((param.main_grad == 0).sum()) for param in params)
    return zeros, torch.cat([param.detach().flatten() for param in params]).norm().item()


@pytest.mark.parametrize(
    ("model", "layout"),
    [(MOE, f"{EP} --use-distributed-optimizer"), (MOE, TP), (DENSE, "--pipeline-model-parallel-size 2")],
    ids=["ep", "tp", "pp"],
)
def test_the_weights_norm_and_the_gradients_zeros_count_each_element_once(model, layout, tmp_path):
    flags = f"{model} --train-iters 1 --max-position-embeddings 20 --vocab-size 200 --seq-length 8"
    flags += " --disable-bias-linear"  # the gradient of a key's bias is zero but for rounding
    ((zeros, norm),) = run_on_ranks(1, _plain_figures, flags)
    asked = "--log-params-norm --log-num-zeros-in-grad --log-memory-to-tensorboard --log-world-size-to-tensorboard"
    step = logged_steps(pretrain_on(2, f"{flags} {layout} {asked} --metrics-file {tmp_path}/m"))[1]
    assert step["num zeros"] == zeros > 0 and step["params norm"] == pytest.approx(norm, abs=2e-3)
    (entry,) = metrics(tmp_path / "m")
    assert entry["world size"] == 2 and entry["mem-max-allocated-bytes"] > 0


def _runs_in(folder):
    """Each offline run's id, with its steps and their losses. Its file is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record as Entry

    runs = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        data, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := 2**15 - at % 2**15) < 7:
                at += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                row = {(i.key or i.nested_key[0]): i.value_json for i in Entry.FromString(pieces).history.item}
                if row:
                    runs.setdefault(path.stem, []).append((int(row["_step"]), float(row["lm loss"])))
                pieces = b""
    return list(runs.values())


@pytest.fixture
def wandb_args(tmp_path, monkeypatch):
    """The server is a closed port of this machine, and there is no key."""
    pytest.importorskip("wandb")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    names = {"wandb_project": "project", "wandb_exp_name": "name", "wandb_entity": None, "wandb_save_dir": None}
    return Namespace(**names, use_wandb=False, save=str(tmp_path))


def test_weights_and_biases_goes_on_after_an_exit_and_starts_anew_after_a_rollback(wandb_args, tmp_path, capfd):
    history = MetricsFile(tmp_path / "metrics.jsonl")

    def run(*stretches):
        sinks = history, weights_and_biases.WeightsAndBiases(wandb_args, history)
        for start, losses in stretches:
            for sink in sinks:
                sink.start_after(start)
                for step, loss in enumerate(losses, start + 1):
                    sink.write(Record(step, step, {"lm loss": loss}))
        sinks[1].close()

    run((0, [9, 8]))
    assert "warning: Weights & Biases cannot be reached" in capfd.readouterr().out
    run((2, [7, 99]), (3, [6]))
    assert sorted(_runs_in(tmp_path)) == [[(1, 9), (2, 8), (3, 7), (4, 6)], [(1, 9), (2, 8), (3, 7), (4, 99)]]


def test_a_missing_client_is_a_warning(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert not weights_and_biases.is_wanted(Namespace(use_wandb=True, wandb_project=None))
    assert "pip install wandb" in capsys.readouterr().out
