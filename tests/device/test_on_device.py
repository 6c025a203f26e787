"""`pytest -m device`: the ops, the collectives and short trainings on the NPU or GPU that is present.

Each runs in processes of its own, as the rest of the suite stays on the CPU. `-m slow` tries these tests on the CPU.
"""

import functools
import sys

import pytest
import torch

from tests.training.commands import EP, FAST, MOE, OVERLAP, TP, figures, free_port, launch

PRESENT = next((kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()), None)
on_device = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(PRESENT, marks=[pytest.mark.device, pytest.mark.skipif(not PRESENT, reason="no NPU or GPU")]),
        pytest.param("cpu", marks=pytest.mark.slow),
    ],
)
# Wide enough for every kernel. Tokens go to all experts, so that no rounding can change the routing.
MODEL = f"""pretrain {MOE} --hidden-size 512 --moe-ffn-hidden-size 128 --seq-length 64 --moe-router-topk 4 --lr 1e-4
    --train-iters 3 --use-cpu-initialization --num-workers 0"""
KERNELS = f"""{FAST} --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
    --moe-permute-fusion --distributed-backend nccl"""
PP = "--pipeline-model-parallel-size 2"
DELTA_NET = """--full-attention-interval 2 --linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 32
    --linear-value-head-dim 32 --mamba-chunk-size 16"""


def run(kind, ranks, command):
    if kind != "cpu" and getattr(torch, kind).device_count() < ranks:
        pytest.skip(f"it needs {ranks} devices")
    job = f"-m torch.distributed.run --master-addr=127.0.0.1 --master-port={free_port()} --nproc-per-node={ranks}"
    arguments = f"{job if ranks > 1 else ''} -m megatron_npu {command}".split()
    status, output = launch([sys.executable, *arguments], timeout=900, MEGATRON_NPU_DEVICE=kind)
    assert status == 0 and f"{ranks} x {kind}" in output, output
    return output


@functools.cache
def on_the_cpu(model):
    return figures(run("cpu", 1, f"{MODEL} {model} --optimization-level 0"))


@on_device
@pytest.mark.parametrize("ranks", [1, 2])
def test_ops_and_collectives(kind, ranks):
    assert "checks passed" in run(kind, ranks, "doctor --dtypes bf16 fp16 fp32")


@on_device
@pytest.mark.parametrize(
    "ranks, model, flags",  # `model` changes the result, so the CPU's run gets it too
    [
        pytest.param(1, "", "--swap-optimizer --use-distributed-optimizer --recompute-activations", id="fp32"),
        pytest.param(1, "", "--bf16", id="bf16"),
        pytest.param(1, "", "--swap-attention --recompute-num-layers 1 --offload-min-bytes 0", id="offload"),
        pytest.param(2, "", f"--bf16 {EP} {OVERLAP} --use-distributed-optimizer --overlap-grad-reduce", id="overlap"),
        pytest.param(2, "", f"--bf16 {EP} --moe-fb-overlap", id="paired"),
        pytest.param(2, "", f"--bf16 {TP} --use-ascend-mc2", id="mc2"),
        pytest.param(2, "", "--bf16 --context-parallel-size 2 --context-parallel-algo megatron_cp_algo", id="ring"),
        pytest.param(2, "", PP, id="pipeline"),
        pytest.param(2, "--num-layers 4", f"{PP} --schedules-method dualpipev --dualpipev-dw-detach", id="dualpipev"),
        pytest.param(1, "--optimizer muon --muon-fp32-matmul-prec highest", "", id="muon"),
        pytest.param(1, "--interleave-sliding-window 16 --softmax-type learnable", "--bf16", id="window"),
        pytest.param(1, DELTA_NET, "", id="deltanet"),
    ],
)
def test_training_equals_the_cpus(kind, ranks, model, flags):
    tolerance = 3e-2 if "--bf16" in flags else 2e-3
    found = figures(run(kind, ranks, f"{MODEL} {model} {KERNELS} {flags}"))
    assert found == pytest.approx(on_the_cpu(model), rel=tolerance)
