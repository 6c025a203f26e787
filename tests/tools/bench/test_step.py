"""What `bench step` runs and reports. The times here are scripted, or not looked at."""

import importlib.metadata
import json
import os
import re
import sys

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.transformer.auxiliary_loss import auxiliary_losses_scaled_by
from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench import step
from megatron_npu.tools.bench.breakdown import ATTENTION, COLLECTIVES, IDLE, MATMUL, REST, Breakdown, profile_step
from megatron_npu.tools.bench.launches import Launches, count_step
from megatron_npu.tools.bench.peer_trainer import PeerTrainer
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import OurTrainer
from megatron_npu.tools.bench.workloads import WORKLOADS
from tests.launcher import run_on_ranks
from tests.training.commands import launch

GIB = 2**30


class ScriptedTeam(Team):
    """On a GPU of 80 GiB, where two sides of `share` fit together and two of `whole` do not."""

    def __init__(self, ranks, build):
        self.build, self.threads, self.results = build, 1, []
        self.peak_bytes = (30 if build.args[0].experts == 16 else 45) * GIB * (0.8 if build.func is OurTrainer else 1)

    def time(self, method="step"):
        if self.build.func is PeerTrainer:
            peer = self.build.args[1]
            if peer.setting == "liger":
                raise RuntimeError("Traceback\nOutOfMemoryError: CUDA out of memory")
            return (0.7 if peer.setting == "torchtitan" else 0.9) * (0.5 if peer.precision == "pure bf16" else 1)
        seconds = {ATTENTION: 0.1, MATMUL: 0.26, REST: 0.12, COLLECTIVES: 0, IDLE: 0.02}
        breakdown, launches = Breakdown(seconds, [("void at::native::sum", 0.1, 7)]), {"its MoE part": Launches(31, 0)}
        self.results = [{profile_step: breakdown, count_step: launches}.get(method, 1e14)]
        return 0.5

    def __exit__(self, *exception):
        pass


@pytest.fixture
def gpu(monkeypatch):
    def version(package):
        if package == "megatron-core":
            raise importlib.metadata.PackageNotFoundError(package)
        return "1.0"

    for name, value in {"device_type": "cuda", "device_name": "NVIDIA H100", "memory_bytes": 80 * GIB}.items():
        monkeypatch.setattr(device, name, lambda value=value: value)
    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(step, "Team", ScriptedTeam)


def test_a_gpu_runs_both_workloads_against_the_fastest_peer_with_master_weights(gpu, capsys, tmp_path):
    step.main(["--json", f"{tmp_path}/figures.json"])
    before, share, whole = re.split(r"\n(?:share|whole): NVIDIA H100, bfloat16", capsys.readouterr().out)
    assert "megatron-core: skipped, since it is not installed" in before
    assert "liger, fp32 masters: skipped, since it fails here: OutOfMemoryError: CUDA out of memory" in before
    assert re.search(r"torchtitan, pure bf16 +0\.350 .* 0\.70x", share)
    assert re.search(r"of the rest, 7 x sum +100\.0 +20\.0%", share)
    assert re.search(r"launches +host syncs\n.*\n?its MoE part +31 +0\n", share)
    assert "we took turns with torchtitan, fp32 masters" in share and "every side ran alone" in whole
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert {f["name"]: (round(f["value"], 6), f["least"], f["most"]) for f in figures} == {
        f"step ({model}), 1 rank: {name}": figure
        for model, useful, idle in [("share", 0.8, 0.03), ("whole", 0.65, 0.05)]
        for name, figure in {
            "speed over torchtitan": (1.4, 1.3, None),
            "peak memory over torchtitan": (0.8, None, 0.85),
            "busy time in matmul and attention": (0.75, useful, None),
            "idle share of the step": (0.04, None, idle),
        }.items()
    }


def test_without_a_peer_our_own_figures_remain(gpu, capsys):
    step.main(["--model", "share", "--peer-settings", "liger", "megatron-core"])
    output = capsys.readouterr().out
    assert "nothing to compare with" in output and "idle share" in output and "speed over" not in output


def counts_of_the_tiny_model():
    trainer = OurTrainer(WORKLOADS["tiny"], torch.float32)
    trainer.step()
    counts, layer = count_step(trainer), trainer.engine.model[0].module.decoder.layers[0].mlp
    x, grad = torch.randn(2, 4, 1, WORKLOADS["tiny"].hidden)
    for _ in range(2):  # the first pass at a new size makes constants
        with auxiliary_losses_scaled_by(torch.tensor(0.5)), counted() as alone:
            layer(x.detach().requires_grad_())[0].backward(grad)
    return *counts.values(), alone


def test_the_counts_of_a_part_are_those_that_it_has_alone():
    ((layer, moe, whole, alone),) = run_on_ranks(1, counts_of_the_tiny_model)
    passes = WORKLOADS["tiny"].layers * WORKLOADS["tiny"].micro_batches
    assert moe == (len(alone.launches), len(alone.syncs))
    assert moe.launches < layer.launches < whole.launches / passes


def test_an_unknown_peer_is_refused():
    with pytest.raises(ConfigError, match=r"has titan; choose among .*torchtitan"):
        step.main(["--peer-settings", "titan"])


@pytest.mark.parametrize(
    ("flags", "source", "reason"),
    [
        ("", "raise OSError('no driver\\nInstall one.')", "OSError: no driver"),
        pytest.param("--bf16 --ranks 2", "import os; os._exit(9)", "ended with status 9", marks=pytest.mark.slow),
    ],
    ids=["raises", "dies"],
)
@pytest.mark.long
def test_the_command_reports_and_skips_a_broken_peer(tmp_path, flags, source, reason):
    pytest.importorskip("transformers")
    (tmp_path / "torchtitan.py").write_text(source)
    (tmp_path / "torchtitan-0.1.dist-info").mkdir()
    (tmp_path / "torchtitan-0.1.dist-info/METADATA").write_text("Name: torchtitan\nVersion: 0.1\n")
    command = f"-m megatron_npu bench step --model tiny --rounds 1 --peer-settings torchtitan grouped_mm {flags}"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    status, output = launch([sys.executable, *command.split()], 400, PYTHONPATH=path)
    assert status == 0, output
    for line in (f"torchtitan, fp32.*: skipped.*{reason}\n", r"speed over transformers +\d+\.\d\d ", r"\nmatmul +\d"):
        assert re.search(line, output), output
