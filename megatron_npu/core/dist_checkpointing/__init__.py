"""Checkpoints that any layout of ranks can write and any other can read."""

from megatron_npu.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron_npu.core.dist_checkpointing.serialization import (
    check_is_distributed_checkpoint,
    load,
    load_common_state_dict,
    load_plain_tensors,
    load_tensors_metadata,
    save,
)

__all__ = [
    "LocalNonpersistentObject",
    "ShardedObject",
    "ShardedTensor",
    "ShardedTensorFactory",
    "check_is_distributed_checkpoint",
    "load",
    "load_common_state_dict",
    "load_plain_tensors",
    "load_tensors_metadata",
    "save",
]
