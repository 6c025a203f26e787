import pytest

from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, TP, figures, pretrain_on, refusal_on


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_the_same_command_resumes_bit_for_bit(tmp_path, precision):
    flags = f"{MOE} {EP} {OVERLAP} {precision} --hidden-dropout 0.1 --attention-dropout 0.1"
    flags += " --eval-iters 1 --eval-interval 2"
    unbroken = pretrain_on(2, flags)
    assert "exiting at iteration 3" in pretrain_on(2, f"{flags} --save {tmp_path} --exit-interval 3")
    resumed = pretrain_on(2, f"{flags} --save {tmp_path} --exit-interval 3")
    assert "resumed from" in resumed
    assert figures(resumed) == figures(unbroken, after=3)
    assert resumed.splitlines()[-2:] == unbroken.splitlines()[-2:]  # the final validation and test
    assert "already reached" in pretrain_on(2, f"{flags} --save {tmp_path}")


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        (MOE, (4, f"{TP} {EP} {FAST}"), (1, "")),
        (MOE, (2, TP), (4, f"{EP} {OVERLAP}")),
        (DENSE, (2, TP), (2, "")),
        (DENSE, (1, ""), (4, "--tensor-model-parallel-size 4")),
    ],
    ids=range(4),
)
def test_any_layout_resumes_from_any_other(tmp_path, model, before, after):
    pretrain_on(before[0], f"{model} {before[1]} --save {tmp_path} --exit-interval 2")
    resumed = pretrain_on(after[0], f"{model} {after[1]} --load {tmp_path}")
    assert figures(resumed) == pytest.approx(figures(pretrain_on(1, model), after=2), rel=1e-4)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    pretrain_on(1, f"{DENSE} --save {tmp_path} --train-iters 1")
    assert "linear_fc1" in refusal_on(2, f"{DENSE} --load {tmp_path} --ffn-hidden-size 64")


def test_a_save_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    assert "--save" in refusal_on(2, f"{DENSE} --save {tmp_path}/file/checkpoints")
