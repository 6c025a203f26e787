"""Traces, and MFU in the log line."""

import json

import pytest

from megatron_npu.core import device
from tests.training.commands import DENSE, logged_steps, pretrain_on, refusal_on

PROFILE = f"{DENSE} --num-layers 1 --global-batch-size 4 --profile --profile-step-start 1"


def traced_steps(folder):
    """By rank, how many steps its trace holds."""
    found = {}
    for path in folder.iterdir():
        events = json.loads(path.read_text())["traceEvents"]
        assert any(event["name"] == "aten::mm" and "Input Dims" in event["args"] for event in events)
        found[path.name.partition(".")[0]] = sum(event["name"].startswith("ProfilerStep#") for event in events)
    return found


def test_chosen_ranks_trace_chosen_steps_and_mfu_names_its_peak(tmp_path):
    flags = f"{PROFILE} --profile-record-shapes --profile-step-end 3 --train-iters 4"
    log = pretrain_on(2, f"{flags} --profile-ranks 1 --profile-save-path {tmp_path}/a --peak-tflops 1e-7")
    assert "records steps 2 to 3" in log and traced_steps(tmp_path / "a") == {"rank1": 2}
    steps = logged_steps(log).values()
    assert {step["peak TFLOP/s"] for step in steps} == {1e-7}
    # Per token: 6 x (attention 32 x (4 x 32 + 16), MLP 2 x 32 x 128, output 32 x 61).
    for step in steps:
        assert step["MFU (%)"] == pytest.approx(100 * step["tokens/s"] * 88512 / 2 / 1e5, rel=0.02)

    log = pretrain_on(2, f"{flags} --profile-ranks -1 --profile-save-path {tmp_path}/b --exit-interval 2")
    assert traced_steps(tmp_path / "b").keys() == {"rank0", "rank1"}, "a run that leaves early still writes"
    assert "MFU" not in log


def test_a_trace_that_cannot_be_made_is_said_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    assert "--profile-step-end 1" in refusal_on(2, f"{PROFILE} --profile-step-end 1")
    assert "names rank 2" in refusal_on(2, f"{PROFILE} --profile-ranks 0 2")
    assert "--profile-save-path" in refusal_on(2, f"{PROFILE} --profile-save-path {tmp_path}/file/x")
    assert "records nothing" in pretrain_on(2, f"{PROFILE} --train-iters 1")


def test_peaks_by_card():
    cards = {"Ascend910B3": 313, "Ascend910B4-1": 280, "Ascend910_9391": 376, "NVIDIA A100-SXM4-80GB": 312}
    cards |= {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA H20": 148, "NVIDIA RTX A1000": None}
    assert {name: device.peak_tflops(name) for name in cards} == cards
