"""The sharding record of a parameter: which parts of its logical tensor it holds, and which ranks hold replicas.

The logical tensor is the whole weight, as it is without parallelism. A box is a rectangular part of it.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.runtime.collectives import Group

Initializer = Callable[[Tensor], Any]
# The rows of a fused weight, as bands: the name of a matrix, and a number of its rows. The bands repeat down to the
# last row, and all bands of one name are one matrix.
Bands = tuple[tuple[str, int], ...]
QUERY = "query"  # --muon-no-split-qkv keeps a weight whole if it has a band of this name


@dataclasses.dataclass(frozen=True)
class Box:
    """A strided view of a contiguous local tensor, and where that view lies in the logical tensor."""

    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: tuple[int, ...]

    @classmethod
    def of(cls, view: Tensor, offset: tuple[int, ...]) -> "Box":
        return cls(int(view.storage_offset()), tuple(view.shape), view.stride(), offset)

    def view(self, local: Tensor) -> Tensor:
        """The box within the parameter, or within anything laid out like it: its gradient, its Adam moments."""
        if not local.is_contiguous():
            raise ValueError(f"a sharded tensor must be contiguous, but one of shape {tuple(local.shape)} is not")
        return local.detach().as_strided(self.shape, self.stride, local.storage_offset() + self.start)

    def within(self, start: int, stop: int) -> Iterator["Box"]:
        """The parts that lie in a range of the local tensor's elements, as boxes of that flat range."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        if 0 in self.shape or max(start, self.start) >= min(stop, self.start + reach + 1):
            return
        if start <= self.start and self.start + reach < stop:
            yield dataclasses.replace(self, start=self.start - start)
            return
        # Rows along the slowest axis follow each other in memory, so the range cuts at most two of them.
        axis = max((axis for axis, size in enumerate(self.shape) if size > 1), key=self.stride.__getitem__)
        rows, step = self.shape[axis], self.stride[axis]
        first_whole = min(max(-((self.start - start) // step), 0), rows)
        last_start = stop - 1 - (reach - (rows - 1) * step)
        end_whole = min(max((last_start - self.start) // step + 1, first_whole), rows)
        for first, end in ((first_whole - 1, first_whole), (first_whole, end_whole), (end_whole, end_whole + 1)):
            if 0 <= first < end <= rows:
                shape, offset = list(self.shape), list(self.offset)
                shape[axis], offset[axis] = end - first, offset[axis] + first
                yield from Box(self.start + first * step, tuple(shape), self.stride, tuple(offset)).within(start, stop)

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offset, self.shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Sharding:
    """Initialisation, gradient reduction, the gradient norm and checkpoints all read this and nothing else.

    Elements of the parameter that are in no box are padding. The global name comes from `global_name`.
    """

    global_shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    tensor_group: Group
    data_group: Group  # its ranks hold replicas, and train on different data
    is_split: bool = False  # over tensor_group; otherwise that holds replicas too
    has_partial_grad: bool = False  # each replica in tensor_group sees only part of the gradient
    is_expert: bool = False
    is_stacked: bool = False  # the first global axis counts experts
    is_vocabulary: bool = False
    is_tied_copy: bool = False  # the same weight lives on an earlier pipeline stage
    initializer: Initializer | None = None
    # None: two axes (after the experts') are one matrix. Empty: they are not, as in a table or a convolution.
    matrices: Bands | None = None

    @property
    def replica_id(self) -> tuple[int, int, int]:
        """All zero on exactly one of the ranks that hold these boxes."""
        return int(self.is_tied_copy), 0 if self.is_split else self.tensor_group.rank, self.data_group.rank

    def stacked(self, index: int, count: int) -> "Sharding":
        """The same tensor as expert `index` of `count`."""
        boxes = tuple(Box(b.start, (1, *b.shape), (1, *b.stride), (index, *b.offset)) for b in self.boxes)
        return dataclasses.replace(self, global_shape=(count, *self.global_shape), boxes=boxes, is_stacked=True)


def describe(
    shape: tuple[int, ...],
    split_axis: int | None = None,
    stride: int = 1,
    *,
    unpadded_size: int | None = None,
    is_expert: bool = False,
    **facts: Any,
) -> Sharding:
    """The record of a local tensor that is replicated, or is this rank's share along `split_axis`.

    With a `stride` of 2 the logical axis is two halves (gate and up), and each rank holds its share of both.
    Halves of the rows are matrices of their own.
    `unpadded_size` is the length of the logical axis, if it was padded to make it divide.
    """
    tensor_group = parallel_state.get_group("etp" if is_expert else "tp")
    data_group = parallel_state.get_group("edp" if is_expert else "dp-cp")
    local, global_shape, boxes = torch.empty(shape, device="meta"), list(shape), []
    if split_axis is None:
        boxes.append(Box.of(local, (0,) * len(shape)))
    else:
        global_shape[split_axis] = unpadded_size or shape[split_axis] * tensor_group.size
        parts = stride if tensor_group.size > 1 else 1  # alone, the halves are adjacent
        share = shape[split_axis] // parts
        for part in range(parts):
            offset = [0] * len(shape)
            offset[split_axis] = (part * tensor_group.size + tensor_group.rank) * share
            if (length := min(share, global_shape[split_axis] - offset[split_axis])) > 0:
                boxes.append(Box.of(local.narrow(split_axis, part * share, length), tuple(offset)))
    if stride > 1 and split_axis == 0:
        facts.setdefault("matrices", tuple((f"part {part}", global_shape[0] // stride) for part in range(stride)))
    is_split = split_axis is not None
    return Sharding(tuple(global_shape), tuple(boxes), tensor_group, data_group, is_split, is_expert=is_expert, **facts)


def set_sharding(param: Any, sharding: Sharding) -> None:
    param.sharding = sharding
    # Megatron's own attributes, for code that was written against them.
    param.tensor_model_parallel = sharding.is_split
    param.sequence_parallel = sharding.has_partial_grad
    param.allreduce = not sharding.is_expert or sharding.data_group.ranks == parallel_state.get_group("dp-cp").ranks
    param.shared = sharding.is_tied_copy


def sharding_of(tensor: Tensor, inside_expert: bool = False) -> Sharding:
    """A parameter's record. A user's own gets one from Megatron's attributes, and without those is replicated."""
    if (record := getattr(tensor, "sharding", None)) is not None:
        return record
    is_split, is_expert = getattr(tensor, "tensor_model_parallel", False), not getattr(tensor, "allreduce", True)
    record = describe(
        tuple(tensor.shape),
        getattr(tensor, "partition_dim", 0) if is_split else None,
        getattr(tensor, "partition_stride", 1),
        is_expert=is_expert or inside_expert,
        has_partial_grad=not is_split and (inside_expert or getattr(tensor, "sequence_parallel", False)),
        is_tied_copy=getattr(tensor, "shared", False),
    )
    experts = parallel_state.get_group("ep")
    return record.stacked(experts.rank, experts.size) if is_expert and not inside_expert else record


def global_part(module: torch.nn.Module, name: str) -> str:
    """What a module's child or tensor is called on every layout, by its `global_names`. Empty drops the level."""
    return getattr(module, "global_names", {}).get(name, name)


def global_name(model: torch.nn.Module, local_name: str) -> str:
    """`decoder.layers.0.mlp.experts.weight1` may be `decoder.layers.5.mlp.experts.experts.linear_fc1.weight`."""
    parts, owner = [], model
    for name in local_name.split("."):
        parts.append(global_part(owner, name))
        owner = getattr(owner, name)
    return ".".join(filter(None, parts))
