"""The engine's device meshes: three row-major views of the same ranks."""

import re
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from megatron_npu.core import device
from megatron_npu.core.fsdp2.config import ParallelEngineConfig
from megatron_npu.core.runtime import communicators, job
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.runtime.communicators import Traffic
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.errors import named, raise_config_problems

# The last view is for ignored modules: it is the first view with the FSDP ranks counted as replicas.
_VIEWS = (("dp", "fsdp", "tp"), ("edp", "efsdp", "ep"), ("dp_fsdp", "cp", "tp"), ("replica", "unsharded", "tp"))
# FSDP moves weights and gradients during the passes, and sums over replicas on a stream of its own.
_TRAFFIC = {
    **dict.fromkeys(("fsdp", "efsdp", "unsharded"), Traffic(("shards",))),
    **dict.fromkeys(("dp", "edp", "replica"), Traffic(("replicas",))),
    "tp": Traffic(("tensor",)),
    "ep": Traffic(("experts",)),
    "cp": Traffic(("tensor", "experts")),
    "dp_fsdp": Traffic(("tensor", "experts"), is_small=True),
}
_GETTER = re.compile(r"(is|get)_(dp|fsdp|tp|edp|efsdp|ep|dp_fsdp|cp)_(enable|group|group_size|rank|device_mesh)")


def mesh_sizes(config: ParallelEngineConfig, world_size: int) -> dict[str, int]:
    """The size of each dimension. CP is carved out of the dp x fsdp ranks."""
    fsdp, tp, cp = config.fully_shard_parallel_size, config.tensor_parallel_size, config.context_parallel_size
    efsdp, ep = config.expert_fully_shard_parallel_size, config.expert_parallel_size
    divisors = {
        f"{named('fully_shard_parallel_size')} x {named('tensor_parallel_size')}": fsdp * tp,
        f"{named('expert_fully_shard_parallel_size')} x {named('expert_parallel_size')}": efsdp * ep,
        f"{named('context_parallel_size')} x {named('tensor_parallel_size')}": cp * tp,
    }
    raise_config_problems(
        problem
        for name, divisor in divisors.items()
        for problem in divisibility_problems("the number of ranks", world_size, name, divisor)
    )
    dp, edp, dp_fsdp = (world_size // divisor for divisor in divisors.values())
    sizes = {"dp": dp, "fsdp": fsdp, "tp": tp, "edp": edp, "efsdp": efsdp, "ep": ep, "dp_fsdp": dp_fsdp, "cp": cp}
    return {**sizes, "replica": dp * fsdp, "unsharded": 1}


def _grid(sizes: dict[str, int], names: tuple[str, ...]) -> torch.Tensor:
    return torch.arange(dist.get_world_size(), dtype=torch.int32, device="cpu").view(*(sizes[name] for name in names))


def _build_views(sizes: dict[str, int]) -> dict[tuple[str, ...], DeviceMesh]:
    members = {
        name: _grid(sizes, names).movedim(axis, -1).flatten(0, -2).tolist()
        for names in _VIEWS
        for axis, name in enumerate(names)
    }
    timeout, chosen = timedelta(seconds=job.timeout_seconds()), communicators.share(members, _TRAFFIC, {})
    groups: dict[str, Any] = {name: communicators.own_group(chosen[name], timeout) for name in members}
    return {
        names: DeviceMesh.from_group(
            [groups[name] for name in names], device.device_type(), _grid(sizes, names), mesh_dim_names=names
        )
        for names in _VIEWS
    }


class ParallelState:
    """For each X of dp, fsdp, tp, edp, efsdp, ep, dp_fsdp and cp, it has `is_X_enable()`, `get_X_group()`,
    `get_X_group_size()`, `get_X_rank()` and `get_X_device_mesh()`. Each engine has its own.
    """

    def __init__(self, config: ParallelEngineConfig) -> None:
        job.join_job(dist.default_pg_timeout)
        self.sizes = mesh_sizes(config, dist.get_world_size())
        for name, dimension in (("data_parallel_size", "dp"), ("expert_data_parallel_size", "edp")):
            if (given := getattr(config, name)) not in (1, size := self.sizes[dimension]):
                warnings.warn(f"{name} is {given}, but the other sizes leave {size}, which is used", stacklevel=3)
        self._views = _build_views(self.sizes)

    def mesh(self, *dimensions: str) -> DeviceMesh:
        return next(view for names, view in self._views.items() if set(dimensions) <= set(names))[dimensions]

    def group(self, dimension: str) -> Group:
        handle = self.mesh(dimension).get_group()
        return Group(dimension, tuple(dist.get_process_group_ranks(handle)), dist.get_rank(handle), handle)

    def __getattr__(self, name: str) -> Callable[[], Any]:
        if not (asked := _GETTER.fullmatch(name)) or (asked[1] == "is") != (asked[3] == "enable"):
            raise AttributeError(f"ParallelState has no attribute {name!r}")
        dimension, question, group = asked[2], asked[3], self.group(asked[2])
        answers = {"enable": group.size > 1, "group": group.handle, "group_size": group.size, "rank": group.rank}
        return lambda: self.mesh(dimension) if question == "device_mesh" else answers[question]
