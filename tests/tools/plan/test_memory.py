"""The formulas of `plan` against real runs."""

import pytest

from tests.launcher import run_on_ranks
from tests.tools.plan.launches import plan
from tests.tools.plan.measuring import measure_step

GPT = """--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 2 --train-iters 1
    --global-batch-size 4 --lr 1e-3 --eval-iters 0 --mock-data --tokenizer-type NullTokenizer --vocab-size 511"""
LLAMA = f"""{GPT} --hidden-dropout 0 --attention-dropout 0 --swiglu --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --ffn-hidden-size 192 --untie-embeddings-and-output-weights"""
EXPERTS = """--num-experts 8 --moe-ffn-hidden-size 32 --moe-router-topk 4 --moe-aux-loss-coeff 0.01 --qk-layernorm
    --moe-token-dispatcher-type alltoall"""
QWEN = f"{LLAMA} {EXPERTS} --group-query-attention --num-query-groups 2 --moe-grouped-gemm"
DEEPSEEK = f"""{LLAMA} {EXPERTS} --moe-grouped-gemm --multi-latent-attention --q-lora-rank 48 --kv-lora-rank 32
    --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 --first-k-dense-replace 1 --n-shared-experts 1
    --mtp-num-layers 1"""
LONGCAT = f"""{DEEPSEEK} --first-k-dense-replace 0 --n-shared-experts 0 --moe-shortcut --num-zero-experts 4
    --num-layers 2 --moe-router-pre-softmax"""
DELTA_NET = f"""{LLAMA} --full-attention-interval 4 --linear-num-key-heads 2 --linear-num-value-heads 4
    --linear-key-head-dim 32 --linear-value-head-dim 32 --mamba-chunk-size 16"""
SPARSE = f"""{DEEPSEEK} --enable-dsa-indexer --index-topk 8 --index-n-heads 4 --index-head-dim 16 --index-topk-freq 2
    --index-skip-topk-offset 1"""
TP, EP = "--tensor-model-parallel-size 2 --sequence-parallel", "--expert-model-parallel-size 2"
PP, CP = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
OVERLAP = f"{EP} --moe-alltoall-overlap-comm --gemm-gradient-accumulation-fusion --moe-overlap-groups 3"
DETACHED = "--schedules-method dualpipev --dualpipev-dw-detach"
PAIRED = f"{OVERLAP} --moe-fb-overlap --global-batch-size 48"
LONG = "--micro-batch-size 8 --global-batch-size 16"  # so that activations outweigh the rest

QUICK = {
    "tp-pp": (4, f"{LLAMA} {TP} {PP} --micro-batch-size 4 --global-batch-size 12"),
    "ep-zero-memory": (2, f"{QWEN} {LONG} {OVERLAP} --moe-zero-memory level0 --use-distributed-optimizer"),
    "latent-cp-recompute": (2, f"{DEEPSEEK} {CP} {EP} {FULL} --micro-batch-size 8 --global-batch-size 8"),
}
WIDE = {
    "defaults": (1, GPT),
    "defaults-long": (1, f"{GPT} {LONG}"),
    "dense": (1, f"{LLAMA} {LONG}"),
    "dense-tp": (2, f"{LLAMA} {LONG} --tensor-model-parallel-size 2"),
    "dense-recompute": (1, f"{LLAMA} {LONG} {FULL}"),
    "dense-level-0": (1, f"{LLAMA} {LONG} --optimization-level 0"),
    "dense-documents": (1, f"{LLAMA} {LONG} --reset-attention-mask --recompute-activation-function"),
    "gates-and-norms": (1, f"{LLAMA} {LONG} --attention-output-gate --norm-after-sublayers --apply-layernorm-1p"),
    "windows": (2, f"{LLAMA} {LONG} {TP} --interleave-sliding-window 16 --softmax-type learnable --use-glm-rope"),
    "all-heads": (2, f"{QWEN} {LONG} {TP} --qk-norm-over-all-heads --num-query-groups 4"),
    "caps": (1, f"{LLAMA} {LONG} --vocab-size 8191 --output-logit-softcapping 30 --attn-logit-softcapping 50"),
    "dense-512": (1, f"{LLAMA} --seq-length 512"),
    "delta-net": (1, f"{DELTA_NET} {LONG}"),
    "delta-net-cp-selective": (2, f"{DELTA_NET} {LONG} {CP} --recompute-granularity selective"),
    "delta-net-tp-recompute": (2, f"{DELTA_NET} {LONG} {TP} {FULL}"),
    "selective": (1, f"{LLAMA} {LONG} --recompute-granularity selective --recompute-modules core_attn mlp"),
    "vocabulary": (1, f"{LLAMA} {LONG} --vocab-size 8191"),
    "vocabulary-chunks": (1, f"{LLAMA} {LONG} --vocab-size 8191 --loss-compute-mode chunk --loss-chunk-size 128"),
    "vocabulary-bf16": (1, f"{LLAMA} {LONG} --vocab-size 8191 --bf16"),
    "moe": (1, f"{QWEN} {LONG}"),
    "moe-short": (1, f"{QWEN} --moe-ffn-hidden-size 256 --seq-length 16"),
    "moe-bf16": (2, f"{QWEN} {LONG} {EP} --bf16 --use-distributed-optimizer"),
    "dense-bf16": (1, f"{LLAMA} {LONG} --bf16"),
    "moe-reuse": (2, f"{QWEN} --bf16 --use-distributed-optimizer --reuse-fp32-param"),
    "moe-sequential": (2, f"{LLAMA} {EXPERTS} {LONG} {EP} --moe-token-dispatcher-type allgather"),
    "moe-tp": (4, f"{QWEN} {LONG} {TP} {EP}"),
    "moe-cp": (2, f"{QWEN} {LONG} {CP}"),
    "moe-ring": (4, f"{QWEN} {LONG} --context-parallel-size 4 --cp-comm-type p2p"),
    "moe-hybrid": (4, f"{QWEN} {LONG} --context-parallel-size 4 --cp-comm-type a2a+p2p --ulysses-degree-in-cp 2"),
    "dense-all-gather": (2, f"{LLAMA} {LONG} {CP} --cp-comm-type all_gather --reset-attention-mask --bf16"),
    "latent-ring": (4, f"{DEEPSEEK} {LONG} {CP} {TP} --cp-comm-type p2p"),
    "moe-recompute": (2, f"{QWEN} {LONG} {EP} {FULL}"),
    "moe-block": (1, f"{QWEN} {LONG} {FULL} --recompute-method block --recompute-num-layers 2"),
    "moe-overlap": (2, f"{QWEN} {LONG} {OVERLAP}"),
    "paired": (2, f"{QWEN} {LONG} {PAIRED}"),
    "paired-recompute": (2, f"{QWEN} {LONG} {PAIRED} {FULL}"),
    "paired-latent": (2, f"{DEEPSEEK} {LONG} {PAIRED} --moe-zero-memory level0"),
    "paired-interleaved": (
        4,
        f"{QWEN} {PP} {LONG} {PAIRED} --global-batch-size 64 --num-virtual-stages-per-pipeline-rank 2",
    ),
    "moe-level1": (2, f"{QWEN} {LONG} {OVERLAP} --moe-zero-memory level1 --n-shared-experts 2"),
    "interleaved": (4, f"{QWEN} {PP} {EP} {LONG} --global-batch-size 64 --num-virtual-stages-per-pipeline-rank 2"),
    "dualpipev": (4, f"{QWEN} {PP} {EP} {LONG} --global-batch-size 80 --schedules-method dualpipev"),
    "dualpipev-deferred": (2, f"{DEEPSEEK} {PP} {LONG} {FULL} --num-layers 8 --global-batch-size 32 {DETACHED}"),
    "shortcut": (1, f"{LONGCAT} {LONG}"),
    "shortcut-ep": (2, f"{LONGCAT} {LONG} {EP} --fix-router"),
    "shortcut-recompute": (2, f"{LONGCAT} {LONG} {EP} {CP} {FULL} --fix-router"),
    "shortcut-moe-recompute": (2, f"{LONGCAT} {LONG} {EP} --moe-layer-recompute --fix-router"),
    "shortcut-paired": (2, f"{LONGCAT} {LONG} {PAIRED} --fix-router"),
    "sparse": (1, f"{SPARSE} {LONG}"),
    "sparse-tp-cp": (4, f"{SPARSE} {LONG} {TP} {CP} --mla-mm-split"),
    "sparse-tp-recompute": (2, f"{SPARSE} {LONG} {TP} {FULL}"),
    "latent": (1, f"{DEEPSEEK} {LONG}"),
    "latent-tp-pp": (4, f"{DEEPSEEK} {LONG} {TP} {PP} {EP} --expert-tensor-parallel-size 1"),
}
CASES = [
    pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in WIDE)) for name, case in {**QUICK, **WIDE}.items()
]


@pytest.mark.parametrize(("world_size", "flags"), CASES)
def test_memory_and_traffic_are_those_of_a_real_run(capsys, world_size, flags):
    report = plan(capsys, f"--world-size {world_size} {flags}")
    measured = run_on_ranks(world_size, measure_step, flags)
    assert report["peak_bytes_per_rank"] == pytest.approx(max(peak for _, peak, *_ in measured), rel=0.15)

    width = world_size // len(report["stages"])
    for number, stage in enumerate(report["stages"]):
        held, peaks, sent, used = zip(*measured[number * width : (number + 1) * width], strict=True)
        assert sum(stage[f"{kind}_bytes"] for kind in ("weights", "gradients", "optimizer")) == pytest.approx(
            held[0], rel=0.01
        )
        assert stage["peak_bytes"] == pytest.approx(max(peaks), rel=0.15)
        links = {name for name in used[0] if name.startswith("link")}
        assert stage["hccl_buffers"].get("links", 0) == len(links) * 2 * 20 * 2**20
        assert stage["hccl_buffers"].keys() - {"links", "world"} == used[0] - links - {"default_pg"}
        for group, size in stage["sent_bytes"].items():
            mean = sum(by_group.get(group, 0) for by_group in sent) / width
            assert size == pytest.approx(mean, rel=0.1, abs=0.01 * sum(stage["sent_bytes"].values())), group
