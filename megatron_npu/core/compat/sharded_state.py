"""For users' layers that write their own `sharded_state_dict`."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing.mapping import ReplicaId, ShardedObject, ShardedStateDict, ShardedTensor
from megatron_npu.core.dist_checkpointing.sharded_module import ShardedModule
from megatron_npu.core.parameters.sharding import describe

Offsets = tuple[tuple[int, int, int], ...]


def make_sharded_tensor_for_checkpoint(
    tensor: Tensor, key: str, prepend_offsets: tuple = (), replica_id: ReplicaId | None = None, **kwargs: Any
) -> ShardedTensor:
    """For a tensor that every tensor- and data-parallel rank holds whole."""
    if replica_id is None:
        replica_id = (0, parallel_state.get_group("tp").rank, parallel_state.get_group("dp-cp").rank)
    return ShardedTensor.from_rank_offsets(
        key, tensor, *prepend_offsets, replica_id=replica_id, prepend_axis_num=len(prepend_offsets), **kwargs
    )


def make_tp_sharded_tensor_for_checkpoint(
    tensor: Tensor,
    key: str,
    tp_axis: int = 0,
    replica_id: ReplicaId | None = None,
    prepend_offsets: tuple = (),
    **kwargs: Any,
) -> ShardedTensor:
    """For a tensor that the tensor-parallel ranks split evenly along `tp_axis`."""
    group, prepended = parallel_state.get_group("tp"), len(prepend_offsets)
    if replica_id is None:
        replica_id = (0, 0, parallel_state.get_group("dp-cp").rank)
    offsets = (*prepend_offsets, (prepended + tp_axis, group.rank, group.size))
    return ShardedTensor.from_rank_offsets(
        key, tensor, *offsets, replica_id=replica_id, prepend_axis_num=prepended, **kwargs
    )


def make_sharded_object_for_checkpoint(
    obj: Any, key: str, sharded_offsets: Offsets = (), replica_id: ReplicaId | None = None, **kwargs: Any
) -> ShardedObject:
    places = sorted(sharded_offsets) or [(0, 0, 1)]
    shape, offset = tuple(count for _, _, count in places), tuple(index for _, index, _ in places)
    replica_id = describe(()).replica_id if replica_id is None else replica_id
    return ShardedObject(key, obj, shape, offset, replica_id, **kwargs)


def make_sharded_tensors_for_checkpoint(
    state_dict: dict[str, Any],
    prefix: str,
    tensor_parallel_layers_axis_map: dict[str, int] | None = None,
    sharded_offsets: Offsets = (),
    extra_state_suffix: str = "_extra_state",
) -> ShardedStateDict:
    """The tensors in the map are split over TP along those axes, and the others are replicated."""
    entries: ShardedStateDict = {}
    for name, value in state_dict.items():
        key, axis = prefix + name, (tensor_parallel_layers_axis_map or {}).get(name)
        if name.endswith(extra_state_suffix):
            entries[key] = make_sharded_object_for_checkpoint(value, key, sharded_offsets)
        elif axis is None:
            entries[key] = make_sharded_tensor_for_checkpoint(value, key, sharded_offsets)
        else:
            entries[key] = make_tp_sharded_tensor_for_checkpoint(value, key, axis, prepend_offsets=sharded_offsets)
    return entries


def sharded_state_dict_default(
    module: torch.nn.Module, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict | None = None
) -> ShardedStateDict:
    """The module's own method if it has one; otherwise what its parameters' records say."""
    method: Any = getattr(type(module), "sharded_state_dict", ShardedModule.sharded_state_dict)
    return method(module, prefix, sharded_offsets, metadata)
