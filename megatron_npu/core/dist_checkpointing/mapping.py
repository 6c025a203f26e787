"""Records that say which part of a global tensor or object a rank holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from megatron_npu.errors import CheckpointError

StateDict = dict[str, Any]
ShardedStateDict = dict[str, Any]
ReplicaId = int | tuple[int, ...]


def is_main_replica(replica_id: ReplicaId) -> bool:
    """Of the ranks that hold the same shard, only the main replica writes it."""
    return replica_id == 0 if isinstance(replica_id, int) else not any(replica_id)


class ShardedBase:
    """A leaf of a sharded state dict that is stored under its own `key`, wherever it stands in the dict."""

    key: str
    data: Any
    replica_id: ReplicaId


@dataclass
class ShardedTensor(ShardedBase):
    """The box of shape `local_shape` at `global_offset` in a tensor of shape `global_shape`.

    `data` may be any view of a parameter, and loading writes through it; if it is None, loading allocates it.
    The global shape and offset have `prepend_axis_num` more leading axes than the box, which is 1 long on them.
    `axis_fragmentations` counts the equal shards along each axis, and is None for uneven ones.
    With `allow_shape_mismatch`, loading ignores what is stored beyond the global shape and zeroes what is not stored.
    With `flattened_range`, `data` is 1-D and holds only that range of the box's elements, in row-major order.
    """

    key: str
    data: torch.Tensor | None = field(repr=False)
    dtype: torch.dtype
    local_shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    axis_fragmentations: tuple[int, ...] | None
    replica_id: ReplicaId = 0
    prepend_axis_num: int = 0
    allow_shape_mismatch: bool = False
    flattened_range: slice | None = None

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: torch.Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: ReplicaId = 0,
        prepend_axis_num: int = 0,
        flattened_range: None = None,
        **init_kwargs: Any,
    ) -> "ShardedTensor":
        """One of equal shards. Each rank offset is (global axis, this shard's index on it, number of shards on it)."""
        if flattened_range is not None:
            raise CheckpointError(f"'{key}': use from_rank_offsets_flat for a shard with a flattened_range")
        box = (1,) * prepend_axis_num + tuple(data.shape)
        indices, counts = [0] * len(box), [1] * len(box)
        for axis, index, count in rank_offsets:
            if not (0 <= axis < len(box) and 0 <= index < count):
                raise CheckpointError(
                    f"'{key}': the rank offset {(axis, index, count)} is not (axis, index, count) "
                    f"with 0 <= axis < {len(box)} and 0 <= index < count"
                )
            indices[axis], counts[axis] = index, count
        return cls(
            key,
            data,
            data.dtype,
            tuple(data.shape),
            tuple(size * count for size, count in zip(box, counts, strict=True)),
            tuple(size * index for size, index in zip(box, indices, strict=True)),
            tuple(counts),
            replica_id,
            prepend_axis_num,
            **init_kwargs,
        )

    @classmethod
    def from_rank_offsets_flat(
        cls,
        key: str,
        data: torch.Tensor,
        non_flat_local_shape: tuple[int, ...],
        *args: tuple[int, int, int],
        flattened_range: slice | None = None,
        **kwargs: Any,
    ) -> "ShardedTensor":
        """As `from_rank_offsets`, where `data` is a range of the elements of a shard of `non_flat_local_shape`."""
        if flattened_range is None:
            raise CheckpointError(f"'{key}': use from_rank_offsets for a shard without a flattened_range")
        whole = torch.empty(non_flat_local_shape, dtype=data.dtype, device="meta")
        return replace(cls.from_rank_offsets(key, whole, *args, **kwargs), data=data, flattened_range=flattened_range)

    @property
    def box_shape(self) -> tuple[int, ...]:
        """The local shape with the prepended axes."""
        return (1,) * self.prepend_axis_num + tuple(self.local_shape)

    @property
    def data_shape(self) -> tuple[int, ...]:
        if self.flattened_range is None:
            return tuple(self.local_shape)
        return (self.flattened_range.stop - self.flattened_range.start,)

    def validate_metadata_integrity(self) -> None:
        box, flat = self.box_shape, self.flattened_range
        if not len(box) == len(self.global_shape) == len(self.global_offset):
            raise CheckpointError(f"The local shape, global shape and offset differ in their number of axes: {self}")
        # An empty shard may lie anywhere: a rank can hold nothing but padding.
        if 0 not in box and any(
            not 0 <= start <= start + size <= whole
            for start, size, whole in zip(self.global_offset, box, self.global_shape, strict=True)
        ):
            raise CheckpointError(f"The shard reaches outside its global shape: {self}")
        if flat is not None and (
            flat.step not in (None, 1)
            or None in (flat.start, flat.stop)
            or not 0 <= flat.start <= flat.stop <= math.prod(box)
        ):
            raise CheckpointError(f"flattened_range must be slice(start, stop) within the local shape: {self}")
        if self.data is not None and (tuple(self.data.shape), self.data.dtype) != (self.data_shape, self.dtype):
            raise CheckpointError(
                f"Data of shape {tuple(self.data.shape)} and dtype {self.data.dtype} does not fit its record: {self}"
            )

    def global_slice(self) -> tuple[int | slice, ...]:
        """The index that takes this shard out of the global tensor."""
        prepended, starts = self.global_offset[: self.prepend_axis_num], self.global_offset[self.prepend_axis_num :]
        return (*prepended, *(slice(start, start + n) for start, n in zip(starts, self.local_shape, strict=True)))

    def without_data(self) -> "ShardedTensor":
        return replace(self, data=None)


@dataclass
class ShardedObject(ShardedBase):
    """One element of an array of small objects, such as each rank's random state. It is never cut or joined."""

    key: str
    data: Any = field(repr=False)
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: ReplicaId = 0

    def __post_init__(self) -> None:
        if len(self.global_shape) != len(self.global_offset) or any(
            not 0 <= index < size for index, size in zip(self.global_offset, self.global_shape, strict=True)
        ):
            raise CheckpointError(f"The object's offset lies outside its global shape: {self}")

    @property
    def unique_key(self) -> str:
        return f"{self.key}/shard_{'.'.join(map(str, self.global_offset))}_{'.'.join(map(str, self.global_shape))}"

    def without_data(self) -> "ShardedObject":
        return replace(self, data=None)


FactoryBuildFn = Callable[[str, torch.Tensor, ReplicaId, slice | None], Any]
FactoryMergeFn = Callable[[Any], torch.Tensor]


@dataclass
class ShardedTensorFactory(ShardedBase):
    """A tensor that is stored as several shards.

    `build_fn(key, data, replica_id, flattened_range)` gives them, in nested dicts and lists. After a load, `merge_fn`
    gets the same structure with the loaded tensors, and returns the whole.
    """

    key: str
    data: torch.Tensor = field(repr=False)
    build_fn: FactoryBuildFn
    merge_fn: FactoryMergeFn
    replica_id: ReplicaId = 0
    flattened_range: slice | None = None

    def build(self) -> Any:
        return self.build_fn(self.key, self.data, self.replica_id, self.flattened_range)


class LocalNonpersistentObject:
    """A leaf that is not saved. Loading hands back the object that the request held."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def unwrap(self) -> Any:
        return self.obj
