"""The flags for offload and recompute in start-up, `plan` and `verify`."""

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import inert_flags
from tests.core.transformer.memory.copies import late_copies
from tests.launcher import run_on_ranks
from tests.tools.plan import test_memory
from tests.tools.plan.launches import command, plan, recorded_launch
from tests.tools.plan.measuring import measure_step
from tests.tools.plan.test_memory import DEEPSEEK, EP, FULL, LLAMA, LONG, PP, QWEN
from tests.training.commands import DENSE, MOE, figures, pretrain_on
from tests.training.flags.test_flag_tables import checked

FINE = "--fine-grained-activation-offloading --offload-modules"
VIRTUAL = f"{PP} --num-virtual-stages-per-pipeline-rank 2"
SCRIPT = f"""{VIRTUAL} --swap-attention --recompute-method block --recompute-num-layers 3 --recompute-in-advance
    --enable-recompute-layers-per-pp-rank"""


def test_no_flag_is_without_effect():
    flags = f"""{MOE} {SCRIPT} --num-layers 4 --swap-modules self_attention,mlp --recompute-norm --recompute-in-bubble
        --recompute-norm-num-layers 1 --recompute-activation-function --recompute-activation-function-num-layers 1"""
    latent = f"{DEEPSEEK} {FULL} --swap-layer-input --mla-swap-core-attn-out {FINE} moe_act"
    for args in (checked(flags, 2), checked(latent)):
        assert inert_flags(args) == args.notices == []


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--swap-modules mlp", "--swap-modules does nothing without --swap-attention"),
        ("--swap-attention --swap-modules mlp,attn", "--swap-modules has attn, which no layer has"),
        ("--swap-layer-input", "without --recompute-granularity full"),
        ("--mla-swap-core-attn-out", "without --multi-latent-attention"),
        ("--recompute-norm-num-layers 1", "without --recompute-norm"),
        (f"{FULL} --recompute-in-advance", "without a pipeline"),
        ("--recompute-in-bubble", "without virtual stages"),
        ("--swap-attention --optimization-level 1", "turns off --swap-attention"),
    ],
)
def test_a_flag_with_nothing_to_act_on_is_accepted_and_told(flags, notice):
    (told,) = checked(f"{DENSE} {flags}").notices
    assert notice in told


def test_megatrons_offload_is_checked():
    with pytest.raises(ConfigError, match="--offload-modules has attn; choose among attn_norm"):
        checked(f"{DENSE} {FINE} attn")
    with pytest.raises(ConfigError, match="--offload-modules needs --fine-grained"):
        checked(f"{DENSE} --offload-modules core_attn")


def test_dropout_lora_and_evaluation_give_the_same_figures():
    base = f"""{MOE} --train-iters 2 --hidden-dropout 0.1 --attention-dropout 0.1 --eval-iters 1 --eval-interval 1
        --moe-grouped-gemm --lora-target-modules linear_qkv linear_fc1 --lora-r 2"""
    moved = f"--swap-attention --recompute-num-layers 1 --recompute-norm {FINE} expert_fc1 --offload-min-bytes 0"
    assert figures(pretrain_on(1, f"{base} {moved}")) == pytest.approx(figures(pretrain_on(1, base)), rel=1e-6)


def _measure(flags):
    with late_copies() as copies:
        _, peak, *_ = measure_step(flags)
    return peak, copies.most_on_host


DEEP = f"{LONG} --num-layers 8"
QUICK = {"swap": (1, f"{QWEN} {LONG} --swap-attention --recompute-num-layers 1 --recompute-norm")}
WIDE = {
    "dense": (1, f"{LLAMA} {DEEP} --swap-attention --swap-modules self_attention,mlp,input_norm"),
    "script": (2, f"{QWEN} {DEEP} {SCRIPT} --global-batch-size 32"),
    "layer input": (2, f"{LLAMA} {DEEP} {FULL} {VIRTUAL} --swap-layer-input --global-batch-size 32"),
    "latent": (1, f"{DEEPSEEK} {LONG} --mla-swap-core-attn-out --recompute-norm"),
    "experts": (2, f"{QWEN} {LONG} {test_memory.OVERLAP} {FINE} expert_fc1 moe_act core_attn qkv_linear mlp_norm"),
    "bubble": (2, f"{LLAMA} {DEEP} {VIRTUAL} --recompute-in-bubble --global-batch-size 48"),
}


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in WIDE)) for name, case in (QUICK | WIDE).items()],
)
def test_plan_gives_the_device_and_host_bytes_of_a_real_run(capsys, ranks, flags):
    flags += " --offload-min-bytes 1024"
    stages = plan(capsys, f"--world-size {ranks} {flags}")["stages"]
    measured = run_on_ranks(ranks, _measure, flags)
    for stage, (peak, on_host) in zip(stages, measured[:: ranks // len(stages)], strict=True):
        assert stage["peak_bytes"] == pytest.approx(peak, rel=0.15)
        assert stage["activations_on_host_bytes"] == pytest.approx(on_host, rel=0.15)


def test_plan_counts_the_recomputed_mlps(capsys):
    (plain,), (swapping,) = (
        plan(capsys, f"{LLAMA} {more}")["stages"] for more in ("", "--swap-attention --recompute-num-layers 3")
    )
    mlp = 2 * (4 * 64) * 3 * 64 * 192  # a step's tokens, through three matrices
    assert swapping["flops"] - plain["flops"] == swapping["recomputed_flops"] == 3 * mlp


@pytest.mark.slow
def test_verify_runs_the_offload(capsys):
    flags = f"{QWEN} {EP} {SCRIPT} --num-layers 8 --world-size 4 --global-batch-size 16 --recompute-norm"
    status, output, errors = command(capsys, f"verify {flags} --recompute-in-bubble --recompute-norm-num-layers 2")
    assert status == 0, output + errors


@pytest.mark.slow
def test_a_recorded_launch_fits_only_with_its_offload(capsys):
    launches = (recorded_launch(index, "more-launches.jsonl")[0] for index in range(15))
    (flags,) = (flags for flags in launches if "--swap-attention" in flags and "--recompute-in-advance" in flags)
    needed = [plan(capsys, each)["needed_bytes_per_rank"] for each in (flags, flags.replace("--swap-attention", ""))]
    assert needed[0] < 64 * 2**30 < needed[1]
