#!/usr/bin/env bash
# Mixtral 8x7B, laid out for 32 devices of 64 GB. launch.sh says how to run it.
set -euo pipefail

NAME=mixtral_8x7b
DEFAULT_NNODES=4

MODEL_ARGS=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --padded-vocab-size 32000
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --norm-epsilon 1e-5 --rotary-base 1000000 --max-position-embeddings 32768

    --num-experts 8 --moe-router-topk 2
    --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.02

    --pipeline-model-parallel-size 4 --expert-model-parallel-size 8
)

source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
