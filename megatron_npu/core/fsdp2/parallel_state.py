"""The engine's device meshes: three row-major views of the same ranks."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from megatron_npu.core import device
from megatron_npu.core.collectives import Group
from megatron_npu.core.fsdp2.config import ParallelEngineConfig
from megatron_npu.core.topology import divisibility_problems
from megatron_npu.errors import raise_config_problems

_VIEWS = (("dp", "fsdp", "tp"), ("edp", "efsdp", "ep"), ("dp_fsdp", "cp", "tp"), ("replica", "unsharded", "tp"))
_GETTER = re.compile(r"(is|get)_(dp|fsdp|tp|edp|efsdp|ep|dp_fsdp|cp)_(enable|group|group_size|rank|device_mesh)")


def mesh_sizes(config: ParallelEngineConfig, world_size: int) -> dict[str, int]:
    """The size of each dimension. CP is carved out of the dp x fsdp ranks."""
    fsdp, tp, cp = config.fully_shard_parallel_size, config.tensor_parallel_size, config.context_parallel_size
    efsdp, ep = config.expert_fully_shard_parallel_size, config.expert_parallel_size
    divisors = {
        "fully_shard_parallel_size x tensor_parallel_size": fsdp * tp,
        "expert_fully_shard_parallel_size x expert_parallel_size": efsdp * ep,
        "context_parallel_size x tensor_parallel_size": cp * tp,
    }
    raise_config_problems(
        problem
        for name, divisor in divisors.items()
        for problem in divisibility_problems("the number of ranks", world_size, name, divisor)
    )
    dp, edp, dp_fsdp = (world_size // divisor for divisor in divisors.values())
    sizes = {"dp": dp, "fsdp": fsdp, "tp": tp, "edp": edp, "efsdp": efsdp, "ep": ep, "dp_fsdp": dp_fsdp, "cp": cp}
    return {**sizes, "replica": dp * fsdp, "unsharded": 1}


def _join_the_job() -> None:
    if dist.is_initialized():
        return
    device.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    is_launched = "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ
    alone: dict[str, Any] = {} if is_launched else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(device.distributed_backend(), **alone)


class ParallelState:
    """For each X of dp, fsdp, tp, edp, efsdp, ep, dp_fsdp and cp, it has `is_X_enable()`, `get_X_group()`,
    `get_X_group_size()`, `get_X_rank()` and `get_X_device_mesh()`. Each engine has its own.
    """

    def __init__(self, config: ParallelEngineConfig) -> None:
        _join_the_job()
        self.sizes = mesh_sizes(config, dist.get_world_size())
        for name, dimension in (("data_parallel_size", "dp"), ("expert_data_parallel_size", "edp")):
            if (given := getattr(config, name)) not in (1, size := self.sizes[dimension]):
                warnings.warn(f"{name} is {given}, but the other sizes leave {size}, which is used", stacklevel=3)
        self._views: dict[tuple[str, ...], DeviceMesh] = {}
        for names in _VIEWS[:3]:  # now, as all ranks must make their groups together
            self._view(names)

    def _view(self, names: tuple[str, ...]) -> DeviceMesh:
        if names not in self._views:
            shape = tuple(self.sizes[name] for name in names)
            self._views[names] = init_device_mesh(device.device_type(), shape, mesh_dim_names=names)
        return self._views[names]

    def mesh(self, *dimensions: str) -> DeviceMesh:
        return self._view(next(names for names in _VIEWS if set(dimensions) <= set(names)))[dimensions]

    def group(self, dimension: str) -> Group:
        handle = self.mesh(dimension).get_group()
        return Group(dimension, tuple(dist.get_process_group_ranks(handle)), dist.get_rank(handle), handle)

    def __getattr__(self, name: str) -> Callable[[], Any]:
        if not (asked := _GETTER.fullmatch(name)) or (asked[1] == "is") != (asked[3] == "enable"):
            raise AttributeError(f"ParallelState has no attribute {name!r}")
        return functools.partial(self._answer, asked[2], asked[3])

    def _answer(self, dimension: str, question: str) -> Any:
        group = self.group(dimension)
        answers = {"enable": group.size > 1, "group": group.handle, "group_size": group.size, "rank": group.rank}
        return self.mesh(dimension) if question == "device_mesh" else answers[question]
