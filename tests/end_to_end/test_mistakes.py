"""A user's mistake stops every rank with one message that names the cause and the fix."""

import re
import sys

import numpy as np
import pytest
import torch

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tests.training.commands import BASE, DENSE, EP, MOE, launch, logged_steps, pretrain_on, refusal_on, torchrun


def write_corpus(prefix, stray_id=None):
    tokens = torch.arange(16 * 40 + 1) % 60
    if stray_id is not None:
        tokens[100] = stray_id
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    builder.add_item(tokens)
    builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return f"{BASE} --data-path {prefix} --split 1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"{MOE} {EP} --num-experts 5",
            "--num-experts 5 is not divisible by --expert-model-parallel-size 2; .* 1 or 5",
        ),
        (f"{DENSE} --tensor-model-parallel-size 4", "world size 2 is not divisible by --tensor-model-parallel-size 4"),
        (f"{DENSE} --global-batch-size 6", "--global-batch-size 6 .* use a multiple of 4"),
        (f"{DENSE} --tensor-model-parallel-size 2 --sequence-parallel --seq-length 15", "--seq-length 15 is not div"),
        (f"{MOE} --tensor-model-parallel-size 2", "needs --sequence-parallel"),
        (f"{DENSE} --micro-batch-size 0", "--micro-batch-size is 0; use 1 or more"),
        (f"{DENSE} --num-layer 3", "unknown flag --num-layer; did you mean --num-layers?"),
        (f"{DENSE} --warmup 3", "--warmup is not supported; the nearest is --lr-warmup-iters"),
        (f"{MOE} --moe-layer-freq __import__('os')", "--moe-layer-freq: invalid"),
        ("--mock-data", "(?s)8 settings.*--num-layers is required.*--tokenizer-type is required"),
        (BASE, "no data to train on"),
        (f"{DENSE} --global-batch-size 6 --num-attention-heads 5 --moe-alltoall-overlap-comm", "^5 settings"),
    ],
    ids=range(12),
)
def test_bad_flags(flags, message):
    assert re.search(message, refusal_on(2, flags))


def test_missing_and_truncated_data(tmp_path):
    flags = write_corpus(tmp_path / "corpus")
    data = tmp_path / "corpus.bin"
    data.write_bytes(data.read_bytes()[:-10])
    assert "corpus.bin" in refusal_on(2, flags)
    data.unlink()
    assert "corpus.bin" in refusal_on(2, flags)


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(tmp_path):
    flags = f"{DENSE} --lr 1e30 --save {tmp_path} --save-interval 1"
    assert re.search("is NaN at iteration 2 .*lower --lr", refusal_on(2, flags))
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "1"
    steps = logged_steps(pretrain_on(2, f"{DENSE} --lr 1e30 --no-check-for-nan-in-loss-and-grad"))
    assert [step["number of skipped iterations"] for step in steps.values()] == [0, 1, 1, 1, 1]


def assert_one_message(status, output, message):
    assert status != 0
    assert len(re.findall("megatron-npu: error:", output)) == 1, output
    assert re.search(f"megatron-npu: error: .*{message}", output), output
    assert "megatron_npu/" not in output, output  # no traceback of ours; torchrun prints its own


def test_a_stray_token_id_on_one_rank_stops_both_under_torchrun(tmp_path):
    flags = write_corpus(tmp_path / "corpus", stray_id=999)
    assert_one_message(*torchrun(2, f"{flags} --num-workers 1"), "999")


def test_an_unknown_flag_is_reported_once_under_torchrun():
    assert_one_message(*torchrun(2, f"{DENSE} --num-layer 3", "-m megatron_npu pretrain"), "--num-layers")


def test_without_torchrun_a_mistake_exits_with_status_2():
    status, output = launch(
        [sys.executable, "-m", "megatron_npu", "pretrain", *DENSE.split()], MEGATRON_NPU_DEVICE="tpu"
    )
    assert_one_message(status, output, "MEGATRON_NPU_DEVICE")
    assert status == 2
