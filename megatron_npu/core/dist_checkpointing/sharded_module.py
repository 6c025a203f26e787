"""Turns a module's sharding records into the `ShardedTensor`s that checkpoints read."""

import operator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ReplicaId,
    ShardedBase,
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron_npu.core.dist_checkpointing.nesting import leaves
from megatron_npu.core.parameters.sharding import Sharding, describe, global_part, sharding_of
from megatron_npu.errors import CheckpointError


def sharded_entry(key: str, local: Tensor, sharding: Sharding) -> ShardedTensor | ShardedTensorFactory:
    """The checkpoint entry of a parameter, or of a tensor laid out like it."""

    def build(key: str, data: Tensor, replica_id: ReplicaId, flattened_range: slice | None) -> dict[str, Any]:
        parts = sharding.boxes
        if flattened_range is not None:
            parts = tuple(part for box in parts for part in box.within(flattened_range.start, flattened_range.stop))
        boxes = [
            ShardedTensor(
                key,
                box.view(data),
                data.dtype,
                box.shape,
                sharding.global_shape,
                box.offset,
                axis_fragmentations=None,
                replica_id=replica_id,
                allow_shape_mismatch=sharding.is_vocabulary,
            )
            for box in parts
        ]
        # Loading writes through the views, so the merged tensor is the one that they were cut from.
        return {"boxes": boxes, "whole": LocalNonpersistentObject(data.detach())}

    if [(box.shape, box.stride) for box in sharding.boxes] == [(local.shape, local.stride())]:
        return build(key, local, sharding.replica_id, None)["boxes"][0]
    return ShardedTensorFactory(key, local, build, operator.itemgetter("whole"), sharding.replica_id)


def _replace_prefix(entries: Any, old: str, new: str) -> None:
    for entry in leaves(entries):
        if isinstance(entry, ShardedBase) and entry.key.startswith(old):
            entry.key = new + entry.key.removeprefix(old)


def _walk(module: torch.nn.Module, prefix: str, offsets: tuple, metadata: dict | None) -> ShardedStateDict:
    if offsets:
        raise CheckpointError("sharded_offsets is not supported: layers are stored by number. Put it in the prefix")
    entries: ShardedStateDict = {}
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)
    for name, value in own.items():
        key = prefix + global_part(module, name)
        if name == "_extra_state":
            entries[prefix + name] = ShardedObject(key, value, (1,), (0,), describe(()).replica_id)
        else:
            entries[prefix + name] = sharded_entry(key, value, sharding_of(value))
    for name, child in module.named_children():
        child_prefix = f"{prefix}{name}."
        method = getattr(child, "sharded_state_dict", None)
        part = method(child_prefix, (), metadata) if method else _walk(child, child_prefix, (), metadata)
        if (renamed := global_part(module, name)) != name:
            _replace_prefix(part, child_prefix, f"{prefix}{renamed}." if renamed else prefix)
        entries.update(part)
    return entries


class ShardedModule(torch.nn.Module):
    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> ShardedStateDict:
        """`state_dict()`'s keys, each with its place under a global name. Children may override this."""
        return _walk(self, prefix, sharded_offsets, metadata)

    def state_dict_for_save_checkpoint(self, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        return self.state_dict(prefix=prefix, keep_vars=keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Megatron's state dicts have an empty entry of this name for each linear layer.
        if type(self).set_extra_state is torch.nn.Module.set_extra_state:
            state_dict.pop(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ModuleWrapper(torch.nn.Module):
    """A wrapper that leaves no trace in the state dict of its `module`."""

    def __init__(self, config: Any, module: torch.nn.Module) -> None:
        super().__init__()
        self.config = config
        self.module: Any = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def state_dict_for_save_checkpoint(self, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        return self.state_dict(prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> ShardedStateDict:
        if hasattr(self.module, "sharded_state_dict"):
            return self.module.sharded_state_dict(*args, **kwargs)
        return ShardedModule.sharded_state_dict(self.module, *args, **kwargs)
