# Sourced by the full-size examples, once they have set NAME, DEFAULT_NNODES and MODEL_ARGS. Run one on every node:
#
#   bash examples/pretrain_MODEL.sh [FLAGS...]         trains; your flags come last, and so win. Run again to resume.
#   bash examples/pretrain_MODEL.sh plan [FLAGS...]    checks the launch and prints its memory, on any machine
#
#   DATA_PATH          a .bin/.idx prefix, a raw file or folder, or a blend of them
#   TOKENIZER_MODEL    the model's Hugging Face folder; add --load with the same folder to start from its weights
#   OUTPUT_DIR         where the checkpoints go (default: under outputs/)
#   NPROC_PER_NODE (default 8), NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT    as for torchrun

if [[ ${1:-} != plan && $* != *--tokenizer-type* ]]; then
    EXTRAS=hf NEEDED_MODULES=transformers
fi
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

export PYTORCH_NPU_ALLOC_CONF=${PYTORCH_NPU_ALLOC_CONF:-expandable_segments:True}
NPROC_PER_NODE=${NPROC_PER_NODE:-8}
NNODES=${NNODES:-$DEFAULT_NNODES}

if [[ ${1:-} == plan ]]; then
    shift
    DATA_PATH=${DATA_PATH:-DATA}
    COMMAND=(-m megatron_npu plan --world-size $((NPROC_PER_NODE * NNODES)))
else
    if [[ -z ${TOKENIZER_MODEL:-} && $* != *--tokenizer-* ]]; then
        echo "TOKENIZER_MODEL is not set; set it to the Hugging Face folder of $NAME, and DATA_PATH to your data" >&2
        exit 2
    fi
    COMMAND=(
        -m torch.distributed.run --nproc_per_node "$NPROC_PER_NODE" --nnodes "$NNODES" --node_rank "${NODE_RANK:-0}"
        --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${MASTER_PORT:-6000}" "$ROOT/pretrain_gpt.py"
    )
fi

ARGS=(
    --normalization RMSNorm --position-embedding-type rope --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --seq-length 4096

    --bf16 --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --gemm-gradient-accumulation-fusion --moe-permute-fusion
    --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb

    --micro-batch-size 1 --global-batch-size 256 --train-iters 2000 --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine
    --lr-warmup-fraction 0.01 --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0

    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER_MODEL:-}" --append-eod
    --log-interval 1 --eval-interval 500 --eval-iters 10
    --save "${OUTPUT_DIR:-$ROOT/outputs/$NAME}/checkpoints" --save-interval 500
)

# No flag turns the overlap off again, so leave it out where the caller's flags rule it out.
NO_OVERLAP='--expert-model-parallel-size[ =]1 |--moe-token-dispatcher-type[ =](allgather|alltoall_seq) '
[[ "$* " =~ $NO_OVERLAP ]] || ARGS+=(--moe-alltoall-overlap-comm)

if [[ $* != *--mock-data* && $* != *--train-data-path* ]]; then
    ARGS+=(--split 98,2,0)
    if [[ -e ${DATA_PATH:-} || -f ${DATA_PATH:-}.idx ]]; then
        ARGS+=(--data-path "$DATA_PATH")
    elif [[ -n ${DATA_PATH:-} ]]; then
        read -r -a BLEND <<<"$DATA_PATH"
        ARGS+=(--data-path "${BLEND[@]}")
    fi
fi

exec "$PYTHON" "${COMMAND[@]}" "${ARGS[@]}" "${MODEL_ARGS[@]}" "$@"
