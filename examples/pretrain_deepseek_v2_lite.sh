#!/usr/bin/env bash
# DeepSeek-V2-Lite, laid out for 8 devices of 64 GB. launch.sh says how to run it.
set -euo pipefail

NAME=deepseek_v2_lite
DEFAULT_NNODES=1

MODEL_ARGS=(
    --num-layers 27 --hidden-size 2048 --ffn-hidden-size 10944 --padded-vocab-size 102400
    --num-attention-heads 16 --multi-latent-attention --qk-layernorm
    --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128
    --norm-epsilon 1e-6 --rotary-base 10000 --max-position-embeddings 163840
    --rope-scaling-type yarn --rope-scaling-factor 40 --rope-scaling-original-max-position-embeddings 4096
    --beta-fast 32 --beta-slow 1 --rope-scaling-mscale 0.707 --rope-scaling-mscale-all-dim 0.707

    --num-experts 64 --moe-router-topk 6 --moe-ffn-hidden-size 1408 --n-shared-experts 2 --first-k-dense-replace 1
    --moe-router-pre-softmax --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.001

    --expert-model-parallel-size 8
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)

source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
