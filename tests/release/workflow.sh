#!/usr/bin/env bash
# Preprocesses, trains, resumes and exports through an installed `megatron-npu`, the argument, outside the checkout.
set -euo pipefail

COMMAND=$1
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
cd "$WORK"
export MEGATRON_NPU_DEVICE=cpu

for first in $(seq 30); do echo "{\"text\": \"$(seq -s ' ' "$first" 60)\"}"; done >corpus.jsonl
TOKENIZER=(--tokenizer-type NullTokenizer --vocab-size 63)
"$COMMAND" preprocess --input corpus.jsonl --output-prefix corpus --append-eod "${TOKENIZER[@]}"

train() {
    "$COMMAND" pretrain --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --swiglu \
        --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --qk-layernorm \
        --num-experts 4 --moe-grouped-gemm --micro-batch-size 4 --train-iters 6 --lr 1e-2 --log-interval 1 \
        --eval-iters 0 --data-path corpus_text_document --split 1,0,0 "${TOKENIZER[@]}" "$@" |
        grep -o 'lm loss: [^ ]*'
}
train >unbroken
train --save run --exit-interval 3 >resumed
train --save run >>resumed
diff unbroken resumed

"$COMMAND" convert --load-dir run --save-dir exported --to hf
grep -q Qwen3MoeForCausalLM exported/config.json
test -s exported/model.safetensors
echo "preprocessed, trained, resumed and exported with $COMMAND"
