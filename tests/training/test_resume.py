import pytest

from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, TP, figures, pretrain_on, refusal_on

PP = "--pipeline-model-parallel-size 2"
SHARDED = "--use-distributed-optimizer"
DEEP = f"{MOE} --num-layers 4"


@pytest.mark.parametrize(
    "layout",
    [
        f"{EP} {OVERLAP}",
        f"{EP} {OVERLAP} --bf16 --async-save",
        f"{PP} --fp16 --initial-loss-scale 1024 --loss-scale-window 2",
        f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --optimizer-selection fused_ema_adamw --eval-ema",
        f"{SHARDED} --bf16 --reuse-fp32-param --async-save",
    ],
    ids=range(5),
)
def test_the_same_command_resumes_bit_for_bit(tmp_path, layout):
    flags = f"{MOE} {layout} --hidden-dropout 0.1 --attention-dropout 0.1"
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
        (DEEP, (4, "--pipeline-model-parallel-size 4"), (4, f"--expert-model-parallel-size 4 {SHARDED} {FAST}")),
        (DEEP, (4, f"--expert-model-parallel-size 4 {SHARDED}"), (4, "--pipeline-model-parallel-size 4")),
        (DEEP, (4, f"{PP} {EP} {SHARDED} {FAST} --num-layers-per-virtual-pipeline-stage 1"), (2, TP)),
        (MOE, (2, EP), (4, f"{PP} {EP} --num-layers 4 --noop-layers 0,2")),
        (DENSE, (4, f"{PP} {SHARDED} --overlap-grad-reduce --overlap-param-gather"), (2, TP)),
        (DENSE, (2, TP), (2, PP)),
        (DENSE, (1, ""), (4, "--tensor-model-parallel-size 4")),
    ],
    ids=range(9),
)
def test_any_layout_resumes_from_any_other(tmp_path, model, before, after):
    pretrain_on(before[0], f"{model} {before[1]} --save {tmp_path} --exit-interval 2")
    resumed = pretrain_on(after[0], f"{model} {after[1]} --load {tmp_path}")
    assert figures(resumed) == pytest.approx(figures(pretrain_on(1, model), after=2), rel=1e-4)


def test_a_moving_average_can_start_in_the_middle_of_a_run(tmp_path):
    pretrain_on(1, f"{DENSE} --save {tmp_path} --exit-interval 2")
    resumed = pretrain_on(1, f"{DENSE} --save {tmp_path} --optimizer-selection fused_ema_adamw")
    assert "no moving average" in resumed
    assert figures(resumed) == pytest.approx(figures(pretrain_on(1, DENSE), after=2), rel=1e-4)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    pretrain_on(1, f"{DENSE} --save {tmp_path} --train-iters 1")
    assert "--ffn-hidden-size is 64" in refusal_on(2, f"{DENSE} --load {tmp_path} --ffn-hidden-size 64")


def test_a_save_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    assert "--save" in refusal_on(2, f"{DENSE} --save {tmp_path}/file/checkpoints")
