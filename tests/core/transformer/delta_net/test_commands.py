"""DeltaNet through the command line: its flags, its layouts, `plan` and `verify`."""

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import parse_args, validate_args
from megatron_npu.training.flags.model import architecture_of
from tests.tools.plan.launches import command, plan, recorded_launch
from tests.training.commands import EP, TP, figures, pretrain_on

SPEC = "--spec mindspeed_llm.tasks.models.spec.qwen3_next_spec layer_spec"
SIZES = "--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 8 --linear-value-head-dim 6"
RUN = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 32 --micro-batch-size 2 --train-iters 2
    --global-batch-size 8 --lr 1e-3 --adam-eps 1e-3 --eval-iters 0 --log-interval 1 --init-method-std 0.1 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 15 --hidden-dropout 0 --attention-dropout 0 --swiglu --qk-layernorm
    --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --add-rmsnorm-offset --num-experts 4
    --moe-ffn-hidden-size 16 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01"""
HYBRID = f"{RUN} {SPEC} {SIZES} --full-attention-interval 2 --mamba-chunk-size 6"
PACKED = f"{HYBRID} --reset-attention-mask --mtp-num-layers 1"
PP, CP = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
MUON = "--optimizer muon --muon-fp32-matmul-prec highest --muon-num-ns-steps 2"
OFFLOAD = "--fine-grained-activation-offloading --offload-modules qkv_linear core_attn attn_proj --offload-min-bytes 0"
SHORT = "--num-layers 2 --global-batch-size 2"
slow = pytest.mark.slow


def checked(flags, ranks=1):
    validate_args(args := parse_args(argv=flags.split()), ranks)
    return args


def test_megatrons_flags_and_mindspeeds_give_one_model():
    ours = architecture_of(checked(f"{HYBRID} --mamba-d-conv 3 --mamba-expand 1 --use-triton-gdn"))
    megatron = f"{RUN} {SIZES} --attention-output-gate --linear-conv-kernel-dim 3 --experimental-attention-variant"
    for pattern in ("2", "[1,0]*2", "[0,1]*2"):
        theirs = architecture_of(checked(f"{megatron} gated_delta_net --linear-attention-freq {pattern}"))
        assert (theirs == ours) == (pattern != "[0,1]*2")
    assert architecture_of(checked(f"{HYBRID} --mamba-d-conv 3 --num-layers 5 --noop-layers 1")) == ours
    unused = checked(f"{RUN} {SIZES} --full-attention-interval 1 --linear-key-head-dim 0")
    assert architecture_of(unused) == architecture_of(checked(RUN))
    assert any("no layer has DeltaNet" in notice for notice in unused.notices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--linear-num-value-heads 3", "--linear-num-value-heads 3 is not divisible"),
        (f"{TP} --linear-num-key-heads 1", "--linear-num-key-heads 1 is not divisible"),
        ("--linear-key-head-dim 0", "need --linear-key-head-dim above 0"),
        ("--linear-attention-freq 4", "contradicts --linear-attention-freq"),
        ("--linear-attention-freq [1,0]", "4 zeros and ones"),
        ("--full-attention-interval 3 --mtp-num-layers 1", "must have softmax attention"),
        ("--full-attention-interval 0 --linear-attention-type gated_delta_net", "needs --linear-attention-freq"),
        (f"{TP} --fp8-format e4m3 --fp8-recipe mxfp8", "DeltaNet's projection"),
    ],
)
def test_mistakes_are_refused_at_start_up(flags, message):
    with pytest.raises(ConfigError, match=message):
        checked(f"{HYBRID} {flags}", 2)


@pytest.mark.parametrize(
    ("ranks", "layout", "both"),
    [
        (4, f"{TP} {CP} --cp-comm-type p2p --recompute-granularity selective {OFFLOAD}", f"{MUON} {SHORT}"),
        pytest.param(2, f"{CP} {EP} --recompute-norm --swap-attention", "", marks=slow),
        pytest.param(2, f"{CP} --optimization-level 0", "--fix-sub-seq-length 7", marks=slow),
        pytest.param(2, f"{EP} --moe-fb-overlap {OFFLOAD}", "", marks=slow),
        pytest.param(2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather", "", marks=slow),
        pytest.param(2, f"{PP} --schedules-method dualpipev --dualpipev-dw-detach", "", marks=slow),
        pytest.param(
            4,
            f"{TP} {PP} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
            "",
            marks=slow,
        ),
        pytest.param(
            4, f"{TP} {CP} --recompute-granularity selective", "--lora-target-modules in_proj out_proj", marks=slow
        ),
    ],
)
def test_training_from_a_seed_is_that_of_one_rank(ranks, layout, both):
    expected = figures(pretrain_on(1, f"{PACKED} {both}"))
    assert figures(pretrain_on(ranks, f"{PACKED} {both} {layout}")) == pytest.approx(expected, rel=1e-4)


def test_plan_counts_the_published_parameters_of_qwen3_next(capsys):
    flags = f"""{RUN} {SPEC} --num-layers 48 --hidden-size 2048 --num-attention-heads 16 --kv-channels 256
        --group-query-attention --num-query-groups 2 --full-attention-interval 4 --num-experts 512 --moe-router-topk 10
        --moe-ffn-hidden-size 512 --n-shared-experts 1 --shared-expert-gate --padded-vocab-size 151936
        --untie-embeddings-and-output-weights --mtp-num-layers 1"""
    assert plan(capsys, flags)["parameters"] == pytest.approx(80e9, rel=0.005)


@slow
def test_a_recorded_launch_is_planned_and_verified(capsys):
    launches = (recorded_launch(index, "more-launches.jsonl")[0] for index in range(1000))
    flags = next(flags for flags in launches if "qwen3_next_spec" in flags)
    assert plan(capsys, flags)["parameters"] > 340e6
    status, output, errors = command(capsys, f"verify {flags}")
    assert status == 0, output + errors


@slow
def test_verify_passes_a_quantised_launch_with_no_op_layers(capsys):
    sizes = "--hidden-size 256 --linear-num-value-heads 32 --linear-key-head-dim 32 --linear-value-head-dim 32"
    flags = f"{PACKED} {TP} {sizes} --moe-ffn-hidden-size 64 --num-layers 5 --noop-layers 4 --world-size 2"
    status, output, errors = command(capsys, f"verify {flags} --fp8-format e4m3 --fp8-recipe mxfp8 --no-slope-check")
    assert status == 0 and "MXFP8:" in output, output + errors
