#!/usr/bin/env bash
# Trains a small Qwen3-style Mixture-of-Experts model on the NPUs, else the GPUs, else 2 CPU ranks.
# Flags given to this script come last, and so win. Run it again to resume.
#
#   DATA_PATH, TOKENIZER_MODEL    your .bin/.idx prefix (or a blend), and a SentencePiece model or Hugging Face folder
#   OUTPUT_DIR                    where the sample corpus, checkpoints and pictures go (default: under outputs/)
#   NPROC_PER_NODE, NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT    as for torchrun
set -euo pipefail

EXTRAS=plot
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
source "$ROOT/examples/machine.sh"

# Your own data gets a folder of its own, so that it does not resume from the sample run.
OUTPUT_DIR=${OUTPUT_DIR:-$ROOT/outputs/pretrain_moe${DATA_PATH:+_$(cksum <<<"$DATA_PATH" | cut -d' ' -f1)}}

if [[ -z ${DATA_PATH:-} ]]; then
    CORPUS=$OUTPUT_DIR/data
    [[ -f $CORPUS/tokenizer.model ]] || "$PYTHON" "$ROOT/examples/stdlib_corpus.py" "$CORPUS"
    TOKENIZER_MODEL=${TOKENIZER_MODEL:-$CORPUS/tokenizer.model}
elif [[ -z ${TOKENIZER_MODEL:-} && $* != *--tokenizer-type* ]]; then
    echo "DATA_PATH is set but TOKENIZER_MODEL is not; set it to the tokenizer that made the data" >&2
    exit 2
fi

TOKENIZER_ARGS=(--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model "${TOKENIZER_MODEL:-}")
[[ ! -d ${TOKENIZER_MODEL:-} ]] || TOKENIZER_ARGS=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER_MODEL")

if [[ -z ${DATA_PATH:-} ]]; then
    # Named for its tokenizer, so that another one never meets ids that it did not make.
    PREFIX=$CORPUS/stdlib_$(find -L "$TOKENIZER_MODEL" -maxdepth 1 -type f -size -64M -exec cat {} + | cksum | cut -d' ' -f1)
    [[ -f ${PREFIX}_text_document.idx ]] ||
        "$PYTHON" -m megatron_npu preprocess --input "$CORPUS/corpus.jsonl" --output-prefix "$PREFIX" \
            "${TOKENIZER_ARGS[@]}" --append-eod
    BLEND=("${PREFIX}_text_document")
elif [[ -e $DATA_PATH || -f $DATA_PATH.idx ]]; then
    BLEND=("$DATA_PATH")
else
    read -r -a BLEND <<<"$DATA_PATH"
fi

MODEL_ARGS=(
    --num-layers 2
    --hidden-size 128
    --num-attention-heads 4
    --group-query-attention
    --num-query-groups 2
    --qk-layernorm
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --position-embedding-type rope
    --swiglu
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --hidden-dropout 0.0
    --attention-dropout 0.0
    --seq-length 128
)

MOE_ARGS=(
    --num-experts 8
    --moe-ffn-hidden-size 128
    --moe-router-topk 2
    --moe-router-load-balancing-type aux_loss
    --moe-aux-loss-coeff 0.01
    --moe-token-dispatcher-type alltoall
    --moe-grouped-gemm
    --gemm-gradient-accumulation-fusion
)

# The fused kernels: Ascend's on an NPU, and Triton's on a GPU. Start-up names those that run.
KERNEL_ARGS=(--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --moe-permute-fusion)

PARALLEL_ARGS=(--tensor-model-parallel-size 1)
if ((WORLD_SIZE % 2 == 0)); then
    PARALLEL_ARGS+=(--expert-model-parallel-size 2)
    # No flag turns the overlap off again, so leave it out where the caller's flags rule it out.
    NO_OVERLAP='--expert-model-parallel-size[ =]1 |--moe-token-dispatcher-type[ =](allgather|alltoall_seq) '
    [[ "$* " =~ $NO_OVERLAP ]] || PARALLEL_ARGS+=(--moe-alltoall-overlap-comm)
fi

TRAINING_ARGS=(
    --micro-batch-size 8
    --global-batch-size $((8 * (WORLD_SIZE > 2 ? WORLD_SIZE : 2)))
    --train-iters 400
    --lr 3e-3
    --min-lr 3e-4
    --lr-decay-style cosine
    --lr-warmup-fraction 0.05
    --adam-beta2 0.95
    --weight-decay 0.1
    --clip-grad 1.0
    --seed 1234
)
((HAS_BF16 == 0)) || TRAINING_ARGS+=(--bf16)

DATA_ARGS=("${TOKENIZER_ARGS[@]}")
[[ $* == *--mock-data* || $* == *--train-data-path* ]] || DATA_ARGS+=(--data-path "${BLEND[@]}" --split 97,2,1)

OUTPUT_ARGS=(
    --log-interval 20
    --eval-interval 100
    --eval-iters 10
    --eval-fixed-samples
    --save "$OUTPUT_DIR/checkpoints"
    --save-interval 200
)
if has_modules "$PYTHON" matplotlib; then
    OUTPUT_ARGS+=(--plot-dir "$OUTPUT_DIR")
else
    echo "For a loss curve and a picture of the expert load, run: $PYTHON -m pip install matplotlib"
fi

exec "$PYTHON" -m torch.distributed.run "${DISTRIBUTED_ARGS[@]}" "$ROOT/pretrain_gpt.py" \
    "${MODEL_ARGS[@]}" \
    "${MOE_ARGS[@]}" \
    "${KERNEL_ARGS[@]}" \
    "${PARALLEL_ARGS[@]}" \
    "${TRAINING_ARGS[@]}" \
    "${DATA_ARGS[@]}" \
    "${OUTPUT_ARGS[@]}" \
    "$@"
