"""Launches for the tests of `plan` and `verify`, and ways to run those commands."""

import json
import os
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_npu.tools import cli

_RUN = """--bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --qk-layernorm
    --untie-embeddings-and-output-weights --seq-length 4096 --micro-batch-size 1 --lr 1e-5 --train-iters 2000
    --hidden-dropout 0 --attention-dropout 0 --use-flash-attn --use-distributed-optimizer --sequence-parallel
    --moe-grouped-gemm --gemm-gradient-accumulation-fusion --moe-token-dispatcher-type alltoall --moe-router-topk 8
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path /no/tokenizer --data-path /no/data --split 100,0,0
    --load /no/weights --save /no/checkpoints --use-mcore-models"""
QWEN3_30B = f"""{_RUN} --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128
    --group-query-attention --num-query-groups 4 --num-experts 128 --moe-ffn-hidden-size 768 --padded-vocab-size 151936
    --moe-aux-loss-coeff 0.001 --global-batch-size 256 --pipeline-model-parallel-size 2
    --expert-model-parallel-size 8"""
DEEPSEEK_V3 = f"""{_RUN} --num-layers 64 --noop-layers 61,62,63 --hidden-size 7168 --ffn-hidden-size 18432
    --num-attention-heads 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128
    --qk-pos-emb-head-dim 64 --v-head-dim 128 --num-experts 256 --moe-ffn-hidden-size 2048 --n-shared-experts 1
    --first-k-dense-replace 3 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-num-groups 8 --moe-router-group-topk 4 --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 0.0001 --mtp-num-layers 1 --padded-vocab-size 129280 --global-batch-size 4096
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 --tensor-model-parallel-size 2
    --pipeline-model-parallel-size 8 --expert-model-parallel-size 32 --expert-tensor-parallel-size 1"""


def recorded_launch(index, name="launches.jsonl"):
    """One of the launches taken from MindSpeed-LLM's scripts, which lie beside the recorded cases."""
    folder = os.environ.get("MEGATRON_NPU_REFERENCE_DIR")
    if not folder or not (path := Path(folder).parent / name).exists():
        pytest.skip(f"there is no {name} beside MEGATRON_NPU_REFERENCE_DIR")
    launch = json.loads(path.read_text().splitlines()[index])
    argv = launch["argv"] if isinstance(launch["argv"], str) else " ".join(launch["argv"])
    return f"--world-size {launch['world_size']} {argv}", launch.get("published_parameters")


def leave_process_group():
    """Another test may have left this process in a job of one rank."""
    if dist.is_initialized():
        dist.destroy_process_group()


def command(capsys, line):
    """The status, stdout and stderr of `megatron-npu`, run in this process."""
    leave_process_group()
    try:
        cli.main(line.split())
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def plan(capsys, flags):
    status, output, errors = command(capsys, f"plan --json {flags}")
    assert status == 0, errors
    return json.loads(output)
