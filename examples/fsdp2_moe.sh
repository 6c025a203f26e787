#!/usr/bin/env bash
# Trains transformers' Qwen3-MoE, at a small size, with FSDP and EP on the NPUs, else the GPUs, else 2 CPU ranks.
# Flags given to this script (--section.key value) come last, and so win. Run it again to resume.
#
#   OUTPUT_DIR    where the sample corpus, the checkpoints and the export go (default: outputs/fsdp2_moe)
#   NPROC_PER_NODE, NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT    as for torchrun
set -euo pipefail

EXTRAS=hf NEEDED_MODULES=transformers
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
source "$ROOT/examples/machine.sh"

OUTPUT_DIR=${OUTPUT_DIR:-$ROOT/outputs/fsdp2_moe}
SAMPLE=$OUTPUT_DIR/sample
[[ -f $SAMPLE/model/config.json ]] || "$PYTHON" "$ROOT/examples/fsdp2_moe.py" "$SAMPLE"

EP=$((WORLD_SIZE % 2 ? 1 : 2))
((HAS_BF16)) && DTYPE=bf16 || DTYPE=fp32

exec "$PYTHON" -m torch.distributed.run "${DISTRIBUTED_ARGS[@]}" -m megatron_npu fsdp2 "$ROOT/examples/fsdp2_moe.yaml" \
    --model.model_name_or_path "$SAMPLE/model" \
    --data.dataset "$SAMPLE/corpus.jsonl" \
    --parallel.fsdp_size "$WORLD_SIZE" \
    --parallel.ep_size "$EP" \
    --parallel.param_dtype "$DTYPE" \
    --training.gradient_accumulation_steps $((WORLD_SIZE == 1 ? 2 : 1)) \
    --training.output_dir "$OUTPUT_DIR" \
    "$@"
