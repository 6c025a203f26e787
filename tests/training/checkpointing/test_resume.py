import pytest
import torch

from megatron_npu.core import dist_checkpointing
from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, TP, figures, logged_steps, pretrain_on, refusal_on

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


def _rates(log):
    return {iteration: step["learning rate"] for iteration, step in logged_steps(log).items()}


@pytest.mark.parametrize(
    "schedule",
    [
        "--lr-decay-style cosine --lr-warmup-fraction 0.3 --iterations-to-skip 2",
        "--lr-decay-style WSD --lr-wsd-decay-iters 4 --lr-warmup-iters 4 --use-checkpoint-opt_param-scheduler",
    ],
)
def test_a_schedule_keeps_its_place_in_iterations_when_the_batch_changes(tmp_path, schedule):
    flags = f"{DENSE} --num-layers 1 --train-iters 9 --global-batch-size 4 {schedule}"
    resumed = f"{flags} --save {tmp_path} --exit-interval 3"
    log = "".join(pretrain_on(1, f"{resumed} --global-batch-size {batch}") for batch in (4, 2, 6))
    assert _rates(log) == pytest.approx(_rates(pretrain_on(1, flags)))
    assert "the schedule follows the flags" not in log


def test_a_changed_schedule_is_reported_in_iterations(tmp_path):
    pretrain_on(1, f"{DENSE} --save {tmp_path} --exit-interval 1")
    log = pretrain_on(1, f"{DENSE} --save {tmp_path} --exit-interval 1 --global-batch-size 2 --lr-decay-iters 4")
    assert "have changed: lr_decay_steps 5 -> 4\n" in log and _rates(log) == {2: pytest.approx(0.75e-2)}


@pytest.mark.parametrize("layout", [SHARDED, f"{PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"])
def test_the_expert_bias_moves_only_in_steps_that_move_the_weights(tmp_path, layout):
    routing = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    # The scale doubles after each good step, and so overflows every other one or so.
    scaling = "--fp16 --initial-loss-scale 131072 --loss-scale-window 1 --hysteresis 1"
    log = pretrain_on(2, f"{MOE} {layout} {routing} {scaling} --train-iters 6 --save {tmp_path} --save-interval 1")
    skipped, moved, before = [], [], 0
    for iteration, step in logged_steps(log).items():
        tensors = dist_checkpointing.load_plain_tensors(tmp_path / f"iter_{iteration:07d}")
        bias = torch.stack([tensors[key] for key in sorted(tensors) if key.endswith("expert_bias")])
        skipped.append(bool(step["number of skipped iterations"]))
        moved.append(bool((bias != before).any()))
        before = bias
    assert True in skipped[skipped.index(False) :], "no step was skipped after the bias had moved"
    assert moved == [not each for each in skipped]
