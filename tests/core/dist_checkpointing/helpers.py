import pytest
import torch
import torch.distributed as dist

from megatron_npu.core.dist_checkpointing import ShardedTensor
from megatron_npu.errors import CheckpointError


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def known(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def box(key, data, global_shape, offset, **options):
    return ShardedTensor(key, data, data.dtype, tuple(data.shape), tuple(global_shape), tuple(offset), None, **options)


def whole(key, data, **options):
    return ShardedTensor.from_rank_offsets(key, data, **options)


def my_share(key, tensor, axis=0, **options):
    """This rank's part of `tensor`, uneven if need be."""
    rank, world_size = place()
    start, stop = (tensor.shape[axis] * edge // world_size for edge in (rank, rank + 1))
    offset = [start if each == axis else 0 for each in range(tensor.ndim)]
    return box(key, tensor.narrow(axis, start, stop - start), tensor.shape, offset, **options)


def refusal(function, *args, **kwargs):
    with pytest.raises(CheckpointError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


class Touches:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
