"""`plan` and `verify` on a launch that is counted in samples and watches itself."""

from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.shrink import STEPS, shrink
from tests.tools.plan.launches import plan

GPT = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 1 --vocab-size 99"
LONG = f"""{GPT} --global-batch-size 16 --train-samples 9000 --rampup-batch-size 4 4 100 --lr-warmup-samples 50
    --on-spike rollback --save /no/checkpoints"""


def test_plan_takes_it(capsys):
    report = plan(capsys, f"{LONG} --world-size 2 --suggest --device-memory-gb 64")
    assert report["parameters"] == plan(capsys, GPT)["parameters"] and report["suggestions"]


def test_verify_shrinks_it_to_a_few_whole_steps():
    launch, _ = Launch(tuple(LONG.split()), 2).completed()
    shrunk = shrink(launch, launch.checked())
    for args in map(Launch.checked, (*shrunk.layouts, shrunk.serial, shrunk.shallow)):
        assert args.train_iters == STEPS and not args.rampup_batch_size
