"""Fine-tuning on records of uneven length, packed and not, gives the loss and the gradients of transformers."""

import pytest
import torch

from tests.models import assert_close
from tests.training.commands import EP, OVERLAP, TP
from tests.training.hugging_face.models import VOCABULARY, reopened
from tests.training.tasks.comparison import CP, LAYOUTS, PER_TOKEN, PP, VARIABLE, assert_step_equals, mean_loss, step_on
from tests.training.tasks.records import Rows, random_records

RECORDS = random_records([(5, 2), (11, 7), (3, 1), (6, 3), (2, 1), (19, 4), (7, 0), (4, 3)], VOCABULARY)
SINGLY = [[record] for record in RECORDS]
PACKED = [RECORDS[:3], RECORDS[3:5], RECORDS[5:6], RECORDS[6:]]
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def check(folder, ranks, flags, rows, size):
    model, batches = reopened(folder), [rows[first : first + size] for first in range(0, len(rows), size)]
    sizes = f"--seq-length 24 --micro-batch-size {size} --global-batch-size {len(rows)}"
    step = step_on(ranks, f"--load {folder} {sizes} {flags}", Rows(rows))
    records = [record for row in rows for record in row]
    loss = per_token = mean_loss(model, records)
    if PER_TOKEN not in flags:
        loss = sum(mean_loss(model, [each for row in batch for each in row]) for batch in batches) / len(batches)
    assert_step_equals(step, model, loss, folder)
    assert_close(torch.tensor(step.validation["lm loss"]), per_token, "the validation loss")
    assert step.tokens == sum(len(record.ids) for record in records)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("case", "rows", "flags"),
    [
        ("qwen3_moe", SINGLY, f"{VARIABLE} --pad-to-multiple-of 1"),
        ("qwen3_moe", PACKED, f"{PER_TOKEN} --moe-token-dispatcher-type alltoall --moe-grouped-gemm"),
        ("deepseek_v3", SINGLY, f"{PER_TOKEN} --moe-token-dispatcher-type alltoall_seq"),
        ("deepseek_v3", PACKED, f"{VARIABLE} --pad-to-multiple-of 3 --moe-grouped-gemm {RECOMPUTE}"),
    ],
    ids=["qwen3_moe", "qwen3_moe, packed", "deepseek_v3", "deepseek_v3, packed"],
)
def test_the_loss_and_every_gradient(saved, case, rows, flags, layout):
    ranks, layout_flags = LAYOUTS[layout]
    check(saved(case), ranks, f"{layout_flags} {flags}", rows, size=2)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("qwen2", "--tensor-model-parallel-size 2"),
        ("qwen2", f"{TP} --optimization-level 0"),
        ("qwen2", f"{PP} --loss-compute-mode chunk --loss-chunk-size 3"),
        ("qwen3_moe", f"{EP} {OVERLAP} --moe-token-dispatcher-type alltoall --overlap-grad-reduce"),
        ("qwen3_moe_mixed", f"{PP} --num-layers-per-virtual-pipeline-stage 1"),
        pytest.param("qwen2", f"{PP} --schedules-method dualpipev --noop-layers 2,3", marks=pytest.mark.slow),
    ],
    ids=["tied, tp alone", "tied, separate logits", "tied, pp, chunks", "overlap", "interleaved", "tied, dualpipev"],
)
def test_other_paths_with_a_micro_batch_that_has_no_target(saved, case, flags):
    check(saved(case), 2, f"{flags} {VARIABLE}", [RECORDS[:3], RECORDS[3:5], RECORDS[5:6], RECORDS[6:7]], size=1)


@pytest.mark.parametrize("mode", [PER_TOKEN, ""], ids=["per token", "per micro-batch"])
@pytest.mark.parametrize(
    ("ranks", "flags", "size"),
    [(1, "", 4), (1, "", 1), (2, "", 1), (4, f"{CP} {PP}", 1)],
    ids=["one micro-batch", "four", "dp", "cp, pp"],
)
def test_uneven_answers(saved, ranks, flags, size, mode):
    records = random_records([(4, 1), (6, 2), (12, 9), (5, 0)], VOCABULARY)
    check(saved("qwen3_moe"), ranks, f"{flags} {mode}", [[record] for record in records], size)
