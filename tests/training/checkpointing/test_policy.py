"""What is saved, kept and loaded."""

import shutil

import pytest
import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.training.checkpointing.folders import TRACKER, write_tracker
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
from tests.training.commands import DENSE, MOE, figures, logged_steps, pretrain_on, refusal_on

NOISY = f"{DENSE} --hidden-dropout 0.1"


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    return root, pretrain_on(1, f"{NOISY} --save {root} --save-interval 1")


@pytest.fixture
def root(_finished, tmp_path):
    """The checkpoints of iterations 1 to 5."""
    return shutil.copytree(_finished[0], tmp_path / "run")


@pytest.fixture
def unbroken(_finished):
    return _finished[1]


def weights(folder):
    tensors = dist_checkpointing.load_plain_tensors(folder)
    return {key: value for key, value in tensors.items() if key.startswith(("decoder.", "embedding."))}


def test_a_background_save_holds_the_state_of_its_own_step_and_only_the_newest_stay(tmp_path):
    flags = f"{NOISY} --save-interval 1"
    pretrain_on(2, f"{flags} --save {tmp_path}/blocking")
    log = pretrain_on(2, f"{flags} --save {tmp_path}/background --async-save --most-recent-k 2 --ckpt-format torch")
    assert "in the torch_dist format (not --ckpt-format torch)" in log
    assert sorted(path.name for path in (tmp_path / "background").iterdir()) == [
        "iter_0000004",
        "iter_0000005",
        TRACKER,
        "metrics.jsonl",
    ]
    both = (weights(tmp_path / name / "iter_0000004") for name in ("blocking", "background"))
    torch.testing.assert_close(*both, rtol=0, atol=0)


@pytest.mark.parametrize("initial", ["--finetune", "--no-load-optim --no-load-rng"])
def test_the_flags_of_the_first_load_do_not_apply_to_resuming(root, tmp_path, initial):
    flags = f"{NOISY} --load {root} --ckpt-step 1 {initial}"
    unbroken = pretrain_on(1, flags)
    pretrain_on(1, f"{flags} --save {tmp_path}/new --exit-interval 3")
    resumed = pretrain_on(1, f"{flags} --save {tmp_path}/new --exit-interval 3")
    assert "resumes in full" in resumed
    assert figures(resumed) == figures(unbroken, after=3)


def test_finetuning_takes_the_weights_and_counts_from_zero(root, tmp_path):
    log = pretrain_on(1, f"{NOISY} --load {root} --finetune --bf16 --lr 0 --train-iters 1 --save {tmp_path}/new")
    assert logged_steps(log)[1]["consumed samples"] == 8
    rounded = {key: value.bfloat16() for key, value in weights(root / "iter_0000005").items()}
    torch.testing.assert_close(weights(tmp_path / "new/iter_0000001"), rounded, rtol=0, atol=0)


def test_a_load_that_gives_no_weights_does_not_pass_unnoticed(root, tmp_path):
    flags = f"{NOISY} --load {tmp_path}/mistyped --finetune"
    assert "or drop --finetune" in refusal_on(1, f"{flags} --save {tmp_path}/new")
    assert "mistyped is not used" in pretrain_on(1, f"{flags} --save {root}")
    assert "is not used" not in pretrain_on(1, f"{NOISY} --load {root}/ --save {root}")


@pytest.mark.parametrize(
    "optimizer",
    ["--optimizer sgd", "--optimizer-selection fused_ema_adamw --bf16", "--optimizer-selection fused_torch_adamw"],
)
def test_a_checkpoint_from_before_the_first_step_resumes(root, tmp_path, optimizer):
    flags = f"{NOISY} --load {root} --finetune --train-iters 2 {optimizer}"
    pretrain_on(1, f"{flags} --save {tmp_path}/new --train-iters 0 --async-save")
    assert saved(tmp_path / "new") == (0, [0])
    assert figures(pretrain_on(1, f"{flags} --save {tmp_path}/new")) == figures(pretrain_on(1, flags))


def test_each_no_load_flag_leaves_out_its_own_part(root, unbroken):
    expected = figures(unbroken)
    fresh = figures(log := pretrain_on(1, f"{NOISY} --load {root} --ckpt-step 3 --no-load-optim"))
    assert "fresh optimizer" in log and "schedule starts again" in log
    assert fresh[4, "learning rate"] == expected[1, "learning rate"] != expected[4, "learning rate"]
    assert fresh[4, "lm loss"] == expected[4, "lm loss"] and fresh[5, "lm loss"] != expected[5, "lm loss"]
    reseeded = figures(pretrain_on(1, f"{NOISY} --load {root} --ckpt-step 3 --no-load-rng"))
    assert reseeded[4, "lm loss"] != expected[4, "lm loss"]


def test_a_checkpoint_without_the_optimizer_warns_and_resumes(tmp_path):
    flags = f"{DENSE} --save {tmp_path} --no-save-optim --no-save-rng --exit-interval 3"
    assert "warning: --no-save-optim" in pretrain_on(1, flags)
    assert not any("optimizer" in key for key in dist_checkpointing.load_tensors_metadata(tmp_path / "iter_0000003"))
    log = pretrain_on(1, flags)
    assert "no optimizer state" in log and list(logged_steps(log)) == [4, 5]


def test_going_back_happens_once_and_deletes_nothing(root, unbroken):
    flags = f"{NOISY} --save {root} --ckpt-step 2 --keep-last-n-checkpoints 1"
    before = weights(root / "iter_0000003")
    assert logged_steps(pretrain_on(1, f"{flags} --exit-interval 3 --lr 0.5")).keys() == {3}
    assert saved(root) == (3, [3])
    assert sorted(path.name for path in (root / "set_aside").iterdir()) == [f"iter_000000{i}" for i in (3, 4, 5)]
    torch.testing.assert_close(weights(root / "set_aside/iter_0000003"), before, rtol=0, atol=0)
    again = pretrain_on(1, flags)
    assert "does not go back again" in again and list(logged_steps(again)) == [4, 5]


def test_a_step_that_is_not_there_is_refused_with_those_that_are(root):
    assert "iterations 1, 2, 3, 4, 5" in refusal_on(1, f"{NOISY} --save {root} --ckpt-step 9")


def test_a_damaged_checkpoint_is_named_and_an_earlier_one_can_be_chosen(root, unbroken):
    file = root / "iter_0000005/common.pt"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert str(file) in refusal_on(1, f"{NOISY} --save {root}")
    assert figures(pretrain_on(1, f"{NOISY} --save {root} --ckpt-step 4")) == figures(unbroken, after=4)


def test_a_run_that_died_before_it_wrote_the_tracker_loses_nothing(root):
    (root / TRACKER).unlink()
    assert "at iteration 5" in pretrain_on(1, f"{NOISY} --save {root}")
    write_tracker(root, 4)
    pretrain_on(1, f"{NOISY} --save {root}")
    assert saved(root) == (5, [1, 2, 3, 4, 5]) and (root / "set_aside/iter_0000005/metadata.json").exists()


def test_a_release_gives_weights_at_iteration_zero(root, tmp_path):
    dist_checkpointing.save(
        {
            key: dist_checkpointing.ShardedTensor.from_rank_offsets(key, value)
            for key, value in weights(root / "iter_0000005").items()
        },
        tmp_path / "converted/release",
    )
    write_tracker(tmp_path / "converted", "release")
    log = pretrain_on(1, f"{NOISY} --load {tmp_path}/converted --save {tmp_path}/converted")
    assert figures(log) == figures(pretrain_on(1, f"{NOISY} --load {root} --finetune"))


def test_a_skipped_iteration_uses_up_its_samples_and_changes_no_weight(tmp_path):
    flags = f"{MOE} --lr 0 --train-iters 3 --pipeline-model-parallel-size 2"
    plain, skipping = (logged_steps(pretrain_on(2, f"{flags} {more}")) for more in ("", "--iterations-to-skip 2"))
    assert skipping[2]["number of skipped iterations"] == 1 and "lm loss" not in skipping[2]
    assert [skipping[3][name] for name in ("lm loss", "consumed samples")] == [plain[3]["lm loss"], 24]
    pretrain_on(1, f"{DENSE} --train-iters 2 --iterations-to-skip 2 --save {tmp_path} --save-interval 1")
    torch.testing.assert_close(weights(tmp_path / "iter_0000001"), weights(tmp_path / "iter_0000002"), rtol=0, atol=0)


def test_a_new_learning_rate_applies_from_the_first_resumed_step(root, unbroken):
    flags = f"{NOISY} --load {root} --ckpt-step 3 --lr 3e-3 --lr-decay-style constant"
    assert figures(pretrain_on(1, f"{flags} --override-opt_param-scheduler"))[4, "learning rate"] == 3e-3
    assert figures(pretrain_on(1, f"{flags} --use-checkpoint-opt_param-scheduler")) == figures(unbroken, after=3)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--num-attention-heads 2", "--num-attention-heads is 2, but was 4"),
        ("--num-layers 1 --finetune", "--num-layers is 1, but was 2"),
        ("--norm-epsilon 1e-3", "is 0.001, but was 1e-05"),
        ("--disable-bias-linear", "--disable-bias-linear is given, but was not"),
        ("--vocab-size 70", "--padded-vocab-size is 71, but was 61"),
        ("--optimizer sgd", "another optimizer"),
        ("--eval-ema", "fused_ema_adamw"),
        ("--keep-last-n-checkpoints 0", "use 1 or more"),
    ],
)
def test_flags_that_do_not_fit_are_refused(_finished, flags, complaint):
    assert complaint in refusal_on(1, f"{NOISY} --load {_finished[0]} {flags}")


def test_only_finetuning_may_change_the_reach_of_rope(tmp_path):
    pretrain_on(1, f"{MOE} --save {tmp_path} --train-iters 1")
    flags = f"{MOE} --load {tmp_path} --train-iters 1 --rotary-base 5e5"
    assert "--finetune" in refusal_on(1, flags)
    assert "warning: --rotary-base" in pretrain_on(1, f"{flags} --finetune")


def test_routing_flags_are_compared_by_what_they_compute(tmp_path):
    pretrain_on(1, f"{MOE} --save {tmp_path} --train-iters 1")
    flags = f"{MOE} --load {tmp_path} --train-iters 1 --moe-router-pre-softmax"
    assert "--moe-router-pre-softmax" in refusal_on(1, flags)
    assert "resumed from" in pretrain_on(1, f"{flags} --norm-topk-prob")


def _with_own_folder(flags, flag, folders):
    return train_with(f"{flags} {flag} {folders[torch.distributed.get_rank()]}")


def test_folders_that_the_nodes_do_not_share_are_refused_before_the_first_step(root, tmp_path):
    flags, empty = f"{NOISY} --no-shared-storage", [tmp_path / "first", tmp_path / "second"]
    for output, error in run_on_ranks(2, _with_own_folder, flags, "--save", empty):
        assert "every node mounts" in error and not logged_steps(output)
    assert not any(any(folder.iterdir()) for folder in empty)
    for _, error in run_on_ranks(2, _with_own_folder, flags, "--load", [root, empty[0]]):
        assert "rank 1 no checkpoint" in error


def test_the_average_is_evaluated_on_request_and_training_does_not_notice():
    flags = f"{DENSE} --optimizer-selection fused_ema_adamw --eval-iters 1 --eval-interval 3"
    plain, averaged = pretrain_on(1, flags), pretrain_on(1, f"{flags} --eval-ema")
    assert figures(plain) == figures(averaged)
    assert "validation loss" in plain.splitlines()[-1] and plain.splitlines()[-1] != averaged.splitlines()[-1]
