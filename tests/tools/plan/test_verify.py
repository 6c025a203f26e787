import functools
import os
import time

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.context_parallel.method import method_in_training
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.distributed.flat_buffer import Bucket
from megatron_npu.core.optimizer import optimizer
from megatron_npu.errors import DataError
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.ranks import RankFailure, run_forked
from megatron_npu.tools.verify.shrink import shrink
from megatron_npu.training.arguments import core_transformer_config_from_args, topology_from_args
from tests.tools.plan.launches import DEEPSEEK_V3, QWEN3_30B, command, leave_process_group, recorded_launch

GPT = "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --micro-batch-size 1"
AXES = ("tp", "pp", "cp", "dp", "ep", "etp", "edp")


def shrunk(flags, world_size):
    launch = Launch(tuple(flags.split()), world_size)
    return shrink(launch, launch.checked())


@pytest.mark.long
def test_a_launch_with_latent_attention_and_mtp_passes(capsys):
    layout = "--world-size 32 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
    features = "--moe-alltoall-overlap-comm --hidden-dropout 0.1 --calculate-per-token-loss --mla-mm-split"
    status, output, _ = command(capsys, f"verify {DEEPSEEK_V3} {layout} {features}")
    assert status == 0, output
    assert "2 ranks, DP=2 EP=2" in output and "slopes:" in output
    assert "switched off: --hidden-dropout" in output and "switched off: --bf16" in output


@pytest.mark.slow
def test_a_clamp_stays_on_at_a_limit_that_the_toy_reaches(capsys):
    blocks = "--swiglu-limit 10 --glu-linear-offset 1 --softmax-type learnable --interleave-sliding-window 128"
    flags = f"{QWEN3_30B.replace('--disable-bias-linear', '')} {blocks} --pipeline-model-parallel-size 1"
    assert shrunk(flags, 8).layouts[0].checked().activation_func_clamp_value == 3
    status, output, _ = command(capsys, f"verify {flags} --world-size 8 --moe-alltoall-overlap-comm")
    assert status == 0 and "clamp" not in output, output


@pytest.mark.slow
def test_a_hybrid_ring_passes(capsys):
    hybrid = "--context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 4 --fix-sub-seq-length 512"
    status, output, _ = command(
        capsys, f"verify {GPT} --world-size 8 --context-parallel-size 8 {hybrid} --attention-dropout 0"
    )
    assert status == 0 and "CP=4" in output, output


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--cp-comm-type p2p --cp-window-size 4 --attention-dropout 0", "a ring of 4 in inner rings of 2"),
        (
            "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 4 2 --attention-dropout 0",
            "Ulysses over 2 ranks, and a ring of 2",
        ),
        ("--context-parallel-algo megatron_cp_algo --attention-dropout 0.1", "Ulysses"),
    ],
)
def test_the_toy_runs_the_launchs_method_of_context_parallelism(flags, method):
    run = "--train-iters 1 --lr 1e-3 --mock-data --tokenizer-type NullTokenizer --vocab-size 60"
    args = shrunk(f"{GPT} {run} --context-parallel-size 8 {flags}", 8).layouts[0].checked()
    assert str(method_in_training(core_transformer_config_from_args(args), args.context_parallel_size)) == method


def test_a_gradient_that_depends_on_the_layout_is_named(capsys):
    flags = f"{GPT} --world-size 4 --tensor-model-parallel-size 4 --sequence-parallel"
    status, output, _ = command(capsys, f"verify {flags} --spec tests.tools.plan.specs partial")
    assert status == 1
    assert "the gradient of decoder.layers.2.pre_mlp_layernorm.gain differs in step 1" in output


def test_a_gradient_that_is_wrong_on_every_layout_is_named(capsys):
    status, output, _ = command(capsys, f"verify {GPT} --world-size 1 --spec tests.tools.plan.specs doubled")
    assert status == 1
    assert "layers.*.pre_mlp_layernorm.gain differs: on one rank its gradient promises 2 times" in output


def test_a_term_that_is_missing_on_every_layout_is_named(capsys):
    status, output, _ = command(capsys, f"verify {GPT} --world-size 1 --spec tests.tools.plan.specs incomplete")
    assert status == 1 and "layers.*.pre_mlp_layernorm.gain differs: on one rank a random step" in output


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def test_a_norm_that_is_wrong_on_every_layout_is_named(capsys, monkeypatch):
    monkeypatch.setattr(optimizer, "global_norm", _doubled(optimizer.global_norm))  # the forked ranks inherit it
    status, output, _ = command(capsys, f"verify {GPT} --world-size 1")
    assert status == 1 and "grad norm differs in step 1" in output


def test_a_wrong_count_of_tokens_is_named(capsys, monkeypatch):
    scale = DistributedDataParallel.scale_gradients
    monkeypatch.setattr(DistributedDataParallel, "scale_gradients", lambda self, factor: scale(self, 1.1 * factor))
    status, output, _ = command(capsys, f"verify {GPT} --world-size 1 --calculate-per-token-loss")
    assert status == 1 and "its gradient promises 1.1 times" in output


def test_a_wrong_scale_of_the_experts_gradients_is_named(capsys, monkeypatch):
    reduce = Bucket.start_reduction
    monkeypatch.setattr(Bucket, "start_reduction", lambda self, scale: reduce(self, 1 / self.group.size))
    experts = "--num-experts 8 --expert-model-parallel-size 2 --disable-bias-linear --moe-grouped-gemm"
    status, output, _ = command(capsys, f"verify {GPT} --world-size 2 {experts}")
    assert status == 1 and "layers.2.mlp.experts.experts.linear_fc2.weight differs" in output and "is 2 times" in output


def test_a_broken_rule_is_a_mistake_and_no_mismatch(capsys):
    status, _, errors = command(capsys, f"verify {GPT} --tensor-model-parallel-size 3")
    assert status == 2 and "--num-attention-heads 16 is not divisible" in errors


@given(*[st.sampled_from([1, 4])] * 6)
def test_every_kind_of_parallelism_is_kept_on_eight_ranks(tp, pp, cp, ep, etp, replicas):
    sizes = f"""--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size {cp}
        --expert-model-parallel-size {ep} --expert-tensor-parallel-size {etp}"""
    flags, world_size = f"{DEEPSEEK_V3} {sizes}", max(tp * cp, ep * etp) * pp * replicas
    real = topology_from_args(Launch(tuple(flags.split()), world_size).checked())
    layouts = [topology_from_args(launch.checked()) for launch in shrunk(flags, world_size).layouts]
    assert all(layout.world_size <= 8 for layout in layouts)
    for axis in AXES:
        assert getattr(real, axis) == 1 or any(getattr(layout, axis) > 1 for layout in layouts), axis


def test_the_toy_keeps_the_features_and_its_twin_has_none():
    features = """--moe-alltoall-overlap-comm --moe-zero-memory level1 --overlap-grad-reduce --overlap-param-gather
        --num-layers-per-virtual-pipeline-stage 4 --recompute-method block --recompute-num-layers 3"""
    result = shrunk(f"{DEEPSEEK_V3} {features}", 1024)
    toy, serial = result.layouts[0].checked(), result.serial.checked()
    for name in ("moe_alltoall_overlap_comm", "overlap_param_gather", "recompute_granularity", "sequence_parallel"):
        assert getattr(toy, name) and not getattr(serial, name), name
    assert (toy.virtual_pipeline_model_parallel_size, toy.moe_zero_memory, toy.moe_overlap_groups) == (2, "level1", 3)
    assert (serial.optimization_level, serial.world_size, serial.moe_zero_memory) == (0, 1, "disable")
    for name in ("mtp_num_layers", "q_lora_rank", "noop_layers", "first_k_dense_replace", "moe_router_group_topk"):
        assert getattr(toy, name) and getattr(toy, name) == getattr(serial, name), name
    assert not (toy.save or toy.load or toy.data_path)


@pytest.mark.parametrize(
    "features",
    [
        "--moe-alltoall-overlap-comm --moe-zero-memory level1 --moe-zero-memory-num-layers 5",
        "--moe-alltoall-overlap-comm --moe-zero-memory level1 --moe-zero-memory-num-layers 5 --optimization-level 1",
        "--reuse-fp32-param --optimization-level 0",
    ],
)
def test_a_valid_launch_shrinks_to_valid_ones(features):
    result = shrunk(f"{DEEPSEEK_V3} {features}", 1024)
    assert [launch.checked().world_size for launch in (*result.layouts, result.serial, result.shallow)] == [8, 1, 1]


def _misbehave(how):
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "hang":
        time.sleep(60)
    elif how == "die":
        os._exit(1)
    else:
        raise DataError("a mistake")


@pytest.mark.parametrize(
    ("how", "error", "seconds"), [("hang", RankFailure, 1), ("die", RankFailure, 60), ("err", DataError, 60)]
)
def test_a_rank_that_fails_ends_the_run(how, error, seconds):
    leave_process_group()
    with pytest.raises(error):
        run_forked(2, functools.partial(_misbehave, how), seconds)


WIDE = {
    "all-kinds": f"""{DEEPSEEK_V3} --world-size 1024 --context-parallel-size 2 --expert-tensor-parallel-size 2
        --calculate-per-token-loss --eod-mask-loss --reset-attention-mask --mtp-num-layers 2""",
    "gpt-defaults": f"{GPT} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --fp16",
    "uneven-sgd": f"""{GPT} --world-size 3 --pipeline-model-parallel-size 3 --num-layer-list 6,10,8 --optimizer sgd
        --loss-compute-mode chunk --recompute-activations""",
    "uneven-interleaved": f"""{GPT} --world-size 4 --pipeline-model-parallel-size 4 --global-batch-size 16
        --decoder-first-pipeline-num-layers 6 --num-virtual-stages-per-pipeline-rank 2
        --microbatch-group-size-per-virtual-pipeline-stage 8""",
    "dualpipev": f"""{GPT} --world-size 2 --pipeline-model-parallel-size 2 --schedules-method dualpipev
        --dualpipev-dw-detach --num-layer-list 5,7,7,5""",
    "extended-ep": f"""{QWEN3_30B} --world-size 32 --tensor-model-parallel-size 2 --moe-tp-extend-ep --fix-router
        --moe-token-dispatcher-type alltoall_seq --moe-permutation-async-comm --moe-alltoall-overlap-comm
        --moe-zero-memory level1 --moe-zero-memory-num-layers 4 --moe-z-loss-coeff 1e-4 --o2-gradient""",
    "dropping": f"""{QWEN3_30B} --world-size 16 --moe-token-dispatcher-type allgather --moe-layer-freq [0,1]*24
        --moe-expert-capacity-factor 1.5 --moe-input-jitter-eps 0.01 --n-shared-experts 4 --shared-expert-gate
        --context-parallel-size 4 --optimizer-selection fused_ema_adamw""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
def test_wide_launches_pass(capsys, name):
    status, output, errors = command(capsys, f"verify {WIDE[name]}")
    assert status == 0, output + errors
    assert ("two layouts together do" in output) == (name == "all-kinds")


@pytest.mark.slow
@pytest.mark.parametrize("index", range(12))
def test_recorded_launches_pass(capsys, index):
    status, output, errors = command(capsys, f"verify {recorded_launch(index)[0]}")
    assert status == 0, output + errors


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 2, 5, 6, 8, 9, 12, 13, 14])  # the others are verified beside their blocks
def test_the_launches_of_later_families_pass(capsys, index):
    status, output, errors = command(capsys, f"verify {recorded_launch(index, 'more-launches.jsonl')[0]}")
    assert status == 0, output + errors
