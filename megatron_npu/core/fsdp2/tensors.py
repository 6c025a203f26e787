"""Conversions between whole tensors, DTensors and a rank's local shard."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Parameter

from megatron_npu.core.runtime.collectives import Group, world
from megatron_npu.core.tensor_parallel.mappings import (
    gather_from_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
)

Region = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def replica_id(tensor: Tensor) -> tuple[int, ...]:
    """All zeros on one of the ranks that hold the same part. Each copy of a mesh holds the whole tensor."""
    if not isinstance(tensor, DTensor):
        return (world().rank,)
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True)
    return int(tensor.device_mesh.mesh.min()), *(index for index, placement in places if placement.is_replicate())


def split_parameter(whole: Tensor, mesh: DeviceMesh, axis: int) -> Parameter:
    """Keep this rank's equal share of `axis`."""
    own = whole.detach().chunk(mesh.size(), axis)[mesh.get_local_rank()].clone(memory_format=torch.contiguous_format)
    return Parameter(DTensor.from_local(own, mesh, [Shard(axis)], run_check=False), whole.requires_grad)


def _chunk(whole: slice, parts: int, index: int) -> slice:
    length = -(-(whole.stop - whole.start) // parts)
    return slice(*(min(whole.start + n * length, whole.stop) for n in (index, index + 1)))


def local_region(tensor: Tensor) -> Region:
    """Where this rank's part lies in the whole."""
    region = [slice(0, size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for dimension, placement in reversed(list(enumerate(tensor.placements))):  # FSDP cuts what TP or EP left
            if (axis := getattr(placement, "dim", None)) is not None:
                region[axis] = _chunk(region[axis], mesh.size(dimension), mesh.get_local_rank(dimension))
    return tuple(region)


def with_length(rows: Tensor, length: int) -> Tensor:
    """Cut or padded with zeros along the first axis. Never a view, on which FSDP would lose its hooks."""
    return rows if len(rows) == length else F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, length - len(rows)))


def own_rows(rows: Tensor, group: Group) -> Tensor:
    """This rank's share of rows that all ranks of the group have."""
    own, share = _chunk(slice(0, len(rows)), group.size, group.rank), -(-len(rows) // group.size)
    part = scatter_to_sequence_parallel_region(with_length(rows, share * group.size), group)
    return with_length(part, own.stop - own.start)


def all_rows(own: Tensor, count: int, group: Group) -> Tensor:
    """The reverse of `own_rows`, for `count` rows in all."""
    share = with_length(own, -(-count // group.size))
    return with_length(gather_from_sequence_parallel_region(share, False, group), count)


def with_scaled_gradient(tensor: Tensor, factor: float) -> Tensor:
    """The gradient that passes through the result is multiplied by `factor`."""
    if factor == 1 or not tensor.requires_grad:
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda grad: grad * factor)
    return view
