"""Megatron's process-group getters, over one Topology. Before initialisation they describe a lone rank."""

import dataclasses
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives, communicators, hccl
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.runtime.communicators import Communicator
from megatron_npu.core.runtime.groups import GroupOptions as GroupOptions
from megatron_npu.core.runtime.groups import communicators_of, is_link, link_name
from megatron_npu.core.runtime.stage_placement import StagePlacement, stage_placement
from megatron_npu.core.runtime.topology import DEFAULT_ORDER, Topology
from megatron_npu.core.runtime.topology import RankGenerator as RankGenerator
from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class _State:
    topology: Topology = dataclasses.field(default_factory=lambda: Topology(1))
    groups: dict[str, Group] = dataclasses.field(default_factory=dict)
    virtual_size: int | None = None
    virtual_rank: int | None = None
    is_v_shaped: bool = False


_state = _State()
# Links that a failed pipeline step has left with messages in flight.
closed_links: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def create_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
) -> dist.ProcessGroup:
    """A group of your own; every rank must create it. `nccl` means the device's own backend."""
    backend = device.distributed_backend() if backend == "nccl" else backend
    return dist.new_group(ranks, timeout, backend, pg_options, use_local_synchronization, group_desc)


def _own_group(name: str, communicator: Communicator, timeout: timedelta) -> Group:
    rank = dist.get_rank()
    if (handle := communicators.own_group(communicator, timeout)) is None:
        return Group(name, (rank,))
    ranks = next(ranks for ranks in communicator.members if rank in ranks)
    return Group(name, ranks, ranks.index(rank), handle, timeout.total_seconds())


def _forget_closed_links() -> None:
    """If any rank has closed a pipeline link, all ranks drop their links, since they must create groups together."""
    handles = communicators.opened()
    if not (links := [key for key in handles if is_link(key[0])]):
        return
    closed = sum(link in closed_links for key in links if (link := handles[key]) is not None)
    if collectives.reduce_number(closed, what="the count of closed links"):
        for key in links:
            del handles[key]


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    pipeline_model_parallel_split_rank: int | None = None,
    pipeline_model_parallel_comm_backend: str | None = None,
    use_sharp: bool = False,
    context_parallel_size: int = 1,
    hierarchical_context_parallel_sizes: list[int] | None = None,
    expert_model_parallel_size: int = 1,
    num_distributed_optimizer_instances: int = 1,
    expert_tensor_parallel_size: int | None = None,
    nccl_communicator_config_path: str | None = None,
    distributed_timeout_minutes: float = 30,
    order: str = DEFAULT_ORDER,
    encoder_tensor_model_parallel_size: int = 0,
    encoder_pipeline_model_parallel_size: int | None = 0,
    get_embedding_ranks: None = None,
    get_position_embedding_ranks: None = None,
    create_gloo_process_groups: bool = True,
    *,
    group_options: GroupOptions | None = None,
    v_shaped_pipeline: bool = False,
) -> None:
    """Create the process groups of a layout. Nothing here needs gloo side groups, so none are made.

    Groups with the same ranks share a process group, unless their transfers run at the same time. All algorithms of
    context parallelism use one group, so `hierarchical_context_parallel_sizes` counts only in the model's config.
    `v_shaped_pipeline` places each rank's two virtual stages for DualPipeV, which is then the schedule.
    """
    global _state
    unsupported = {
        "pipeline_model_parallel_split_rank": pipeline_model_parallel_split_rank is not None,
        "pipeline_model_parallel_comm_backend": pipeline_model_parallel_comm_backend is not None,
        "use_sharp": use_sharp,
        "num_distributed_optimizer_instances": num_distributed_optimizer_instances != 1,
        "nccl_communicator_config_path": nccl_communicator_config_path is not None,
        "encoder_tensor_model_parallel_size": bool(encoder_tensor_model_parallel_size),
        "encoder_pipeline_model_parallel_size": bool(encoder_pipeline_model_parallel_size),
        "get_embedding_ranks": get_embedding_ranks is not None,
        "get_position_embedding_ranks": get_position_embedding_ranks is not None,
    }
    if given := [name for name, is_given in unsupported.items() if is_given]:
        raise ConfigError(f"initialize_model_parallel does not support {', '.join(given)}; leave the default")
    if not dist.is_initialized():
        raise ConfigError("call torch.distributed.init_process_group before initialize_model_parallel")
    if model_parallel_is_initialized():
        raise ConfigError("model parallelism is already initialised; call destroy_model_parallel first")
    if v_shaped_pipeline and (pipeline_model_parallel_size < 2 or virtual_pipeline_model_parallel_size != 2):
        raise ConfigError("v_shaped_pipeline needs 2 or more pipeline ranks, and 2 virtual stages on each; set those")
    topology = Topology(
        dist.get_world_size(),
        tp=tensor_model_parallel_size,
        pp=pipeline_model_parallel_size,
        cp=context_parallel_size,
        ep=expert_model_parallel_size,
        expert_tp=expert_tensor_parallel_size,
        order=order,
    )
    options, timeout = group_options or GroupOptions(), timedelta(minutes=distributed_timeout_minutes)
    virtual_size = virtual_pipeline_model_parallel_size
    chosen = communicators_of(topology, options, stage_placement(topology.pp, virtual_size, v_shaped_pipeline))
    if communicators.uses_hccl() and (megabytes := hccl.buffer_sizes(options.hccl_group_buffer).get(hccl.LINKS)):
        hccl.set_link_buffer(megabytes)
    if topology.pp > 1:
        _forget_closed_links()
    groups = {name: _own_group(name, communicator, timeout) for name, communicator in chosen.items()}
    _state = _State(topology, groups, virtual_size, None if virtual_size is None else 0, v_shaped_pipeline)


def destroy_model_parallel() -> None:
    global _state
    _state = _State()


def model_parallel_is_initialized() -> bool:
    return bool(_state.groups)


is_initialized = model_parallel_is_initialized


def get_topology() -> Topology:
    return _state.topology


def get_group(axes: str) -> Group:
    """This rank's group along some axes, such as "tp" or "dp-cp"."""
    return _state.groups[axes] if _state.groups else Group(axes)


def get_stage_placement() -> StagePlacement:
    return stage_placement(get_group("pp").size, _state.virtual_size, _state.is_v_shaped)


def get_current_stage() -> int:
    """The stage of the model chunk that this rank is building or running."""
    return get_stage_placement().stage(get_group("pp").rank, (_state.virtual_size and _state.virtual_rank) or 0)


def get_pipeline_link(direction: str, index: int) -> Group:
    """What carries "forward" or "backward" messages between pipeline ranks `index` and `index + 1`, on a ring."""
    return get_group(link_name(direction, index % get_group("pp").size))


def _handle(axes: str, required: bool = True) -> dist.ProcessGroup | None:
    handle = get_group(axes).handle
    if handle is None and required:
        raise ConfigError(f"this rank has no {axes} group; call parallel_state.initialize_model_parallel first")
    return handle


def get_tensor_model_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("tp", check_initialized)


def get_tensor_model_parallel_world_size() -> int:
    return get_group("tp").size


def get_tensor_model_parallel_rank() -> int:
    return get_group("tp").rank


def get_context_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("cp", check_initialized)


def get_context_parallel_world_size() -> int:
    return get_group("cp").size


def get_context_parallel_rank() -> int:
    return get_group("cp").rank


def get_pipeline_model_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("pp", check_initialized)


def get_pipeline_model_parallel_world_size() -> int:
    return get_group("pp").size


def get_pipeline_model_parallel_rank() -> int:
    return get_group("pp").rank


def get_tensor_and_context_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("tp-cp", check_initialized)


def get_tensor_and_context_parallel_world_size() -> int:
    return get_group("tp-cp").size


def get_tensor_and_context_parallel_rank() -> int:
    return get_group("tp-cp").rank


def get_expert_model_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("ep", check_initialized)


def get_expert_model_parallel_world_size() -> int:
    return get_group("ep").size


def get_expert_model_parallel_rank() -> int:
    return get_group("ep").rank


def get_expert_tensor_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("etp", check_initialized)


def get_expert_tensor_parallel_world_size() -> int:
    return get_group("etp").size


def get_expert_tensor_parallel_rank() -> int:
    return get_group("etp").rank


def get_expert_tensor_and_model_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("etp-ep", check_initialized)


def get_expert_tensor_and_model_parallel_world_size() -> int:
    return get_group("etp-ep").size


def get_expert_tensor_and_model_parallel_rank() -> int:
    return get_group("etp-ep").rank


def get_expert_data_parallel_group(check_initialized: bool = True) -> dist.ProcessGroup | None:
    return _handle("edp", check_initialized)


get_data_modulo_expert_parallel_group = get_expert_data_parallel_group


def get_expert_data_parallel_world_size() -> int:
    return get_group("edp").size


def get_expert_data_parallel_rank() -> int:
    return get_group("edp").rank


def get_data_parallel_group(
    with_context_parallel: bool = False, partial_data_parallel: bool = False
) -> dist.ProcessGroup | None:
    """There is one distributed optimizer over all replicas, so its partial group is the whole one."""
    return _handle("dp-cp" if with_context_parallel else "dp")


def get_data_parallel_world_size(with_context_parallel: bool = False, partial_data_parallel: bool = False) -> int:
    return get_group("dp-cp" if with_context_parallel else "dp").size


def get_data_parallel_rank(with_context_parallel: bool = False, partial_data_parallel: bool = False) -> int:
    return get_group("dp-cp" if with_context_parallel else "dp").rank


def get_data_parallel_src_rank(with_context_parallel: bool = False) -> int:
    return get_group("dp-cp" if with_context_parallel else "dp").ranks[0]


def get_tensor_and_data_parallel_group(with_context_parallel: bool = False) -> dist.ProcessGroup | None:
    return _handle("tp-dp-cp" if with_context_parallel else "tp-dp")


def get_model_parallel_group() -> dist.ProcessGroup | None:
    return _handle("tp-pp")


def get_model_parallel_src_rank() -> int:
    return get_group("tp-pp").ranks[0]


def get_expert_tensor_model_pipeline_parallel_group() -> dist.ProcessGroup | None:
    return _handle("etp-ep-pp")


def get_embedding_group() -> dist.ProcessGroup | None:
    return _handle("embedding")


def get_tensor_model_parallel_src_rank() -> int:
    return get_group("tp").ranks[0]


def get_context_parallel_global_ranks(check_initialized: bool = True) -> list[int]:
    return list(get_group("cp").ranks)


def get_pipeline_model_parallel_first_rank() -> int:
    return get_group("pp").ranks[get_stage_placement().end_ranks[0]]


def get_pipeline_model_parallel_last_rank() -> int:
    return get_group("pp").ranks[get_stage_placement().end_ranks[1]]


def get_pipeline_model_parallel_next_rank() -> int:
    pipeline = get_group("pp")
    return pipeline.ranks[(pipeline.rank + 1) % pipeline.size]


def get_pipeline_model_parallel_prev_rank() -> int:
    pipeline = get_group("pp")
    return pipeline.ranks[pipeline.rank - 1]


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _state.virtual_size


def set_virtual_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _state.virtual_size = world_size


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _state.virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.virtual_rank = rank


def _is_stage(stage: int, any_chunk: bool) -> bool:
    return get_stage_placement().rank_of(stage) == get_group("pp").rank if any_chunk else get_current_stage() == stage


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    return _is_stage(0, ignore_virtual)


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    return _is_stage(get_stage_placement().last_stage, ignore_virtual)


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    return is_pipeline_first_stage(ignore_virtual) or is_pipeline_last_stage(ignore_virtual)
