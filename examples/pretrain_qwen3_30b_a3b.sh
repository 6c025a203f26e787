#!/usr/bin/env bash
# Qwen3-30B-A3B, laid out for 16 devices of 64 GB. launch.sh says how to run it.
set -euo pipefail

NAME=qwen3_30b_a3b
DEFAULT_NNODES=2

MODEL_ARGS=(
    --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --padded-vocab-size 151936
    --num-attention-heads 32 --group-query-attention --num-query-groups 4 --kv-channels 128 --qk-layernorm
    --norm-epsilon 1e-6 --rotary-base 1000000 --max-position-embeddings 40960

    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768
    --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.001

    --pipeline-model-parallel-size 2 --expert-model-parallel-size 8
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)

source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
