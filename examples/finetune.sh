#!/usr/bin/env bash
# Tunes a model with LoRA on chats and then with DPO on pairs, and shows its answers before and after each stage.
# By default it makes a tiny model and its data. It runs on this machine's NPUs, else its GPUs, else 2 CPU ranks.
# Flags given to this script go to both stages, and come last, so they win. Run it again to resume.
#
#   MODEL_PATH, SFT_DATA    your Hugging Face folder, and your records
#   DPO_DATA                your pairs; without them, your model gets the first stage only
#   QUESTIONS               a file of questions, one on each line, which are asked as one conversation
#   OUTPUT_DIR              where the checkpoints and the tuned models go (default: under outputs/)
#   NPROC_PER_NODE, MASTER_PORT    as for torchrun
set -euo pipefail

EXTRAS=hf NEEDED_MODULES=transformers NNODES=1 NODE_RANK=0
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
source "$ROOT/examples/machine.sh"

# Your own model gets a folder of its own, so that it does not resume from another run.
OWN=${MODEL_PATH:-}${SFT_DATA:-}${DPO_DATA:-}
OUTPUT_DIR=${OUTPUT_DIR:-$ROOT/outputs/finetune${OWN:+_$(cksum <<<"$OWN" | cut -d' ' -f1)}}

if [[ -z $OWN ]]; then
    SAMPLE=$OUTPUT_DIR/sample
    [[ -f $SAMPLE/questions.txt ]] || "$PYTHON" "$ROOT/examples/finetune_sample.py" "$SAMPLE"
    MODEL_PATH=$SAMPLE/model SFT_DATA=$SAMPLE/chats.jsonl DPO_DATA=$SAMPLE/pairs.jsonl
    QUESTIONS=${QUESTIONS:-$SAMPLE/questions.txt}
    # A tiny model needs high learning rates.
    LENGTH=128 MICRO_BATCH=4 ANSWER_LENGTH=24
    SFT_ARGS=(--train-iters 100 --lr 3e-3)
    DPO_ARGS=(--train-iters 60 --lr 5e-4 --dpo-beta 0.5)
elif [[ -z ${MODEL_PATH:-} || -z ${SFT_DATA:-} ]]; then
    echo "To tune your own model, set both MODEL_PATH and SFT_DATA. For the sample, unset them and DPO_DATA" >&2
    exit 2
else
    LENGTH=2048 MICRO_BATCH=1 ANSWER_LENGTH=128
    SFT_ARGS=(--train-iters 200 --lr 2e-4)
    DPO_ARGS=(--train-iters 100 --lr 2e-5)
fi

TUNING_ARGS=(
    --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2
    --lora-r 16
    --lora-alpha 32
    --lora-ckpt-filter
    --seq-length "$LENGTH"
    --no-pad-to-seq-lengths
    --micro-batch-size "$MICRO_BATCH"
    --global-batch-size $((MICRO_BATCH * (WORLD_SIZE > 2 ? WORLD_SIZE : 2)))
    --lr-decay-style cosine
    --lr-warmup-fraction 0.05
    --split 100,0,0
    --log-interval 10
    --save-interval 100
    --use-flash-attn
)
((HAS_BF16 == 0)) || TUNING_ARGS+=(--bf16)

# tune STAGE MODEL DATA FLAGS... trains adapters on MODEL, and merges them into $OUTPUT_DIR/STAGE-model.
tune() {
    local stage=$1 model=$2 data=$3
    shift 3
    if [[ -d $OUTPUT_DIR/$stage-model ]]; then
        echo "$OUTPUT_DIR/$stage-model is finished; to tune it anew, set another OUTPUT_DIR"
        return
    fi
    "$PYTHON" -m torch.distributed.run "${DISTRIBUTED_ARGS[@]}" "$ROOT/posttrain_gpt.py" --stage "$stage" \
        --load "$model" --data-path "$data" --save "$OUTPUT_DIR/$stage" "${TUNING_ARGS[@]}" "$@"
    "$PYTHON" -m megatron_npu convert --load-dir "$OUTPUT_DIR/$stage" --save-dir "$OUTPUT_DIR/$stage-model" --to hf
}

# ask TITLE MODEL shows the model's answers, and keeps them for the summary.
ask() {
    [[ -n ${QUESTIONS:-} ]] || return 0
    local answers status=0
    answers=$("$PYTHON" -m megatron_npu generate --load "$2" --chat --greedy --max-new-tokens "$ANSWER_LENGTH" \
        <"$QUESTIONS" 2>&1) || status=$?
    printf -v answers '\n== %s\n%s\n' "$1" "$answers"
    echo "$answers"
    SUMMARY+=$answers
    return "$status"
}

SUMMARY=${QUESTIONS:+$'== The questions\n'$(cat "$QUESTIONS")$'\n'}
ask "Before tuning" "$MODEL_PATH" || true # a base model may have no chat template to be asked in

tune sft "$MODEL_PATH" "$SFT_DATA" --neat-pack "${SFT_ARGS[@]}" "$@"
TUNED=$OUTPUT_DIR/sft-model
ask "After LoRA on the chats" "$TUNED"

if [[ -n ${DPO_DATA:-} ]]; then
    # Under LoRA, DPO's reference is the model that the stage begins from.
    # DPO only widens the gap between two answers, and may make both unlikely. --pref-ftx keeps the chosen one likely.
    tune dpo "$TUNED" "$DPO_DATA" --pref-ftx 1 "${DPO_ARGS[@]}" "$@"
    TUNED=$OUTPUT_DIR/dpo-model
    ask "After DPO on the pairs" "$TUNED"
fi

printf '\n%s\nThe tuned model is %s\n' "$SUMMARY" "$TUNED"
