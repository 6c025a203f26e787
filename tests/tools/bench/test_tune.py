"""What `bench tune` runs and reports. The times here are scripted, or not looked at."""

import json
import re
import sys

import numpy as np
import pytest
import torch

from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench import tune
from megatron_npu.tools.bench.peer_trainer import Peer
from megatron_npu.tools.bench.records import draw_record, packed_rows, step_records
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.tuners import RANK, OurTuner, PeerTuner, TuningPeer
from megatron_npu.tools.bench.workloads import WORKLOADS
from megatron_npu.training import hugging_face
from tests.launcher import run_on_ranks
from tests.training.commands import launch

pytest.importorskip("peft")
TINY = WORKLOADS["tiny"]


def test_the_records_have_the_stated_lengths():
    random = np.random.RandomState(1)
    answers = [draw_record(WORKLOADS["reference"], random).is_target for _ in range(2000)]
    assert np.median([(~each).sum() for each in answers]) == pytest.approx(32, rel=0.1)
    assert np.median([each.sum() for each in answers]) == pytest.approx(128, rel=0.1)
    assert max(map(len, answers)) == 511


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_s_records_fill_its_rows(name):
    work = WORKLOADS[name]
    assert len(packed_rows(work, step_records(work))) == work.micro_batch * work.micro_batches


def first_steps(folder):
    peers = [PeerTuner(TINY, TuningPeer(Peer("eager", "fp32"), False, size)) for size in (2, 8, None)]
    peers[0].weights.model.model.save_pretrained(folder)
    engine = OurTuner(TINY, torch.float32, lora=False).engine
    hugging_face.load_weights(engine.model, folder, engine.args)
    engine.optimizer.reload_model_params()
    result = engine.train_step()
    return (engine.mean_losses([result.losses])[0]["lm loss"], result.grad_norm), [peer.step() for peer in peers]


def test_every_side_computes_the_same_loss_and_gradient_norm(tmp_path):
    ((ours, theirs),) = run_on_ranks(1, first_steps, tmp_path)
    assert theirs == [pytest.approx(ours, rel=1e-4)] * 3


def adapter_sizes():
    sides = OurTuner(TINY, torch.float32, lora=True), PeerTuner(TINY, TuningPeer(Peer("eager", "fp32"), True, 2))
    for side in sides:
        side.step()
    return [side.trained_parameters() for side in sides]


def test_peft_trains_what_we_do_and_an_a_each_for_keys_and_values():
    ((ours, theirs),) = run_on_ranks(1, adapter_sizes)
    assert theirs - ours == TINY.layers * 2 * RANK * TINY.hidden


class ScriptedTeam(Team):
    def __init__(self, ranks, build):
        self.peer = build.args[1] if build.func is PeerTuner else None
        self.threads, self.results, self.peak_bytes = 1, [7], 2**30 * (2 if self.peer else 1)

    def time(self, method="step"):
        if self.peer is None:
            return 1.0
        if self.peer.peer.setting == "eager-compiled":
            raise RuntimeError("Traceback\nno compiler")
        return {None: 1.5, 2: 2.5, 4: 2.0, 8: 3.0}[self.peer.batch_size] - 0.25 * (self.peer.peer.setting == "eager")

    def __exit__(self, *exception):
        pass


def test_the_ratios_are_against_the_fastest_padded_setting(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tune, "Team", ScriptedTeam)
    tune.main(["--json", f"{tmp_path}/figures.json", "--peer-settings", "grouped_mm", "eager", "eager-compiled"])
    output = capsys.readouterr().out
    assert "we took turns with peft, eager, 4 records a batch" in output and "fails here: no compiler" in output
    assert re.search(r"transformers, grouped_mm, packed .* 1\.50x", output)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [(f["value"], f["least"], f["most"]) for f in figures] == [
        (1.75, 1.5, None),
        (1.75, 1.3, None),
        (0.5, None, 0.8),
    ]


@pytest.mark.parametrize("flags", ["--peer-settings torchtitan", "--peer-batch-sizes 0"])
def test_a_bad_setting_is_refused(flags):
    with pytest.raises(ConfigError, match=flags.replace(" ", " has ")):
        tune.main(flags.split())


@pytest.mark.slow
def test_the_command_prints_its_ratios():
    flags = "--model tiny --rounds 1 --peer-settings grouped_mm --peer-batch-sizes 2 --bf16"
    status, output = launch([sys.executable, "-m", "megatron_npu", "bench", "tune", *flags.split()], 400)
    assert status == 0 and "skipped" not in output, output
    assert re.search(r"speed over transformers, padded +\d.*\n.*speed over peft.*\n.*memory over peft", output), output
