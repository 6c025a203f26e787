"""Checkpoints that any layout of ranks can write and any other can read."""

from megatron_npu.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor

__all__ = ["LocalNonpersistentObject", "ShardedObject", "ShardedTensor"]
