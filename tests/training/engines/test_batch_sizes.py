"""Runs that are counted in samples, and batches that grow."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.errors import ConfigError
from megatron_npu.training.engines.batch_sizes import BatchSizes
from tests.training.commands import DENSE, figures, logged_steps, pretrain_on
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.flags.test_flag_tables import checked

BY_SAMPLES = DENSE.replace("--train-iters 5", "--train-samples 42")


@given(
    st.integers(1, 8),
    st.integers(1, 8),
    st.integers(0, 6),
    st.integers(0, 300),
    st.integers(0, 99),
    st.integers(0, 500),
)
def test_the_count_of_steps_is_that_of_a_plain_loop(start, increment, rises, ramp, consumed, end):
    sizes, steps, at = BatchSizes(start + rises * increment, start, increment, ramp), 0, consumed
    while at + (size := start + increment * (rises if at >= ramp else at * rises // ramp)) <= end:
        assert sizes.at(at) == size
        steps, at = steps + 1, at + size
    assert sizes.steps_until(consumed, end) == steps


def test_a_run_in_samples_equals_the_same_run_in_steps():
    in_samples = pretrain_on(1, f"{BY_SAMPLES} --lr-warmup-samples 16 --lr-decay-samples 32")
    assert figures(in_samples) == figures(pretrain_on(1, f"{DENSE} --lr-warmup-iters 2 --lr-decay-iters 4"))


def test_a_growing_batch_is_the_same_on_two_ranks_and_across_a_resume(tmp_path):
    flags = f"{BY_SAMPLES} --rampup-batch-size 4 4 10 --lr-warmup-samples 20"
    whole = pretrain_on(1, flags)
    steps = logged_steps(whole).values()
    assert [step["global batch size"] for step in steps] == [4, 4, 4, 8, 8, 8] and "6/       6" in whole
    assert [step["learning rate"] for step in steps][:5] == pytest.approx([0, 2e-3, 4e-3, 6e-3, 1e-2])
    first = pretrain_on(1, f"{DENSE} --global-batch-size 4 --train-iters 1")
    assert figures(first)[1, "grad norm"] == figures(whole)[1, "grad norm"]
    cut = pretrain_on(2, f"{flags} --save {tmp_path}/a --exit-interval 2") + pretrain_on(
        2, f"{flags} --save {tmp_path}/a"
    )
    assert figures(cut) == pytest.approx(figures(whole), rel=1e-3)

    pretrain_on(1, f"{flags} --save {tmp_path}/b --exit-interval 4")
    smaller = logged_steps(pretrain_on(1, f"{flags} --save {tmp_path}/b --global-batch-size 4"))
    assert smaller[5]["learning rate"] == 1e-2 and smaller[max(smaller)]["consumed samples"] == 40


def test_fsdp2s_batch_grows_too(tmp_path):
    fsdp2.write_model(tmp_path / "model", "llama"), fsdp2.write_records(tmp_path / "data.jsonl")

    def log(name, flags=""):
        ramp = "--training.max_steps -1 --training.train_samples 17 --training.rampup_batch_size 2 2 4"
        rest = "--training.gradient_accumulation_steps 2 --training.iterations_to_skip 1 --training.save_steps 3"
        return fsdp2.fsdp2_on(1, tmp_path / "model", tmp_path / "data.jsonl", tmp_path / name, f"{ramp} {rest} {flags}")

    whole = log("whole")
    assert [step["consumed samples"] for step in logged_steps(whole).values()] == [2, 4, 8, 12, 16]
    resumed = log("cut", f"--training.resume_from_checkpoint {tmp_path}/whole/checkpoints/iter_0000003")
    assert figures(resumed) == figures(whole, after=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DENSE} --train-samples 800", "both give the run's length"),
        (f"{DENSE} --lr-warmup-samples 8", "--lr-warmup-samples does not go with --train-iters; use --lr-warmup-iters"),
        (f"{BY_SAMPLES} --lr-decay-iters 2", "use --lr-decay-samples"),
        (f"{BY_SAMPLES} --train-samples 3", "less than one batch"),
        (f"{DENSE} --rampup-batch-size 4 4 10", "give the run's length as --train-samples"),
        (f"{BY_SAMPLES} --rampup-batch-size 4 3 10", "does not lead from 4 to the global batch of 8"),
        (f"{BY_SAMPLES} --rampup-batch-size 2 3 10", "gives a batch of 5"),
        (f"{BY_SAMPLES} --rampup-batch-size 4 4", "give the first size, its increment"),
    ],
    ids=range(8),
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        checked(flags)
