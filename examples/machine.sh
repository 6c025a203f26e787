# Source this after environment.sh to set WORLD_SIZE, HAS_BF16 and torchrun's DISTRIBUTED_ARGS for this machine.

export PYTORCH_NPU_ALLOC_CONF=${PYTORCH_NPU_ALLOC_CONF:-expandable_segments:True}

MACHINE=$("$PYTHON" -c '
import torch
from megatron_npu.core import device
from megatron_npu.errors import UserError, print_error
try:
    print(device.device_count() if device.is_accelerator() else 2, int(device.has_fast_matmul(torch.bfloat16)))
except UserError as error:
    print_error(error)
    raise SystemExit(2)')
read -r DEVICES HAS_BF16 <<<"${MACHINE##*$'\n'}"

NPROC_PER_NODE=${NPROC_PER_NODE:-$DEVICES}
NNODES=${NNODES:-1}
NODE_RANK=${NODE_RANK:-0}
MASTER_ADDR=${MASTER_ADDR:-127.0.0.1}
MASTER_PORT=${MASTER_PORT:-6000}
WORLD_SIZE=$((NPROC_PER_NODE * NNODES))

DISTRIBUTED_ARGS=(
    --nproc_per_node "$NPROC_PER_NODE"
    --nnodes "$NNODES"
    --node_rank "$NODE_RANK"
    --master_addr "$MASTER_ADDR"
    --master_port "$MASTER_PORT"
)
