"""Divides a model into FSDP units. Gradients are averaged by a sum and a division, because HCCL has no AVG."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from megatron_npu.core.fsdp2.config import FSDPPlanConfig, PlanError, dtype_named
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.patterns import is_within, matching_modules
from megatron_npu.core.fsdp2.structure import callable_parts, layers_of, outermost, parameter_names
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import ConfigError, named

_UNIT_ARGUMENTS = ("reshard_after_forward", "shard_placement_fn", "mp_policy", "offload_policy")
_CAN_FORCE_SUMS = hasattr(FSDPModule, "set_force_sum_reduction_for_comms")  # from torch 2.8
# From the same version, a unit's frozen weights may have another dtype than its trained weights.
CAN_MIX_TYPES = _CAN_FORCE_SUMS


def _average(replicas: Group, shards: int, summed: Tensor) -> None:
    undivided = 1 if summed.dtype == torch.float16 else shards  # FSDP itself divides a sum that might overflow
    collectives.all_reduce(summed.div_(undivided * replicas.size), replicas, what="the gradients of a unit").wait()


def _shard(module: Any, state: ParallelState, replicas: str, shards: str, **arguments: Any) -> None:
    if _CAN_FORCE_SUMS:
        mesh = state.mesh(replicas, shards) if state.sizes[replicas] > 1 else state.mesh(shards)
        fully_shard(module, mesh=mesh, **arguments)
        module.set_force_sum_reduction_for_comms(True)
        return
    # torch 2.7 always uses AVG between replicas, so FSDP is told only of the shards, and a hook does the rest.
    try:
        fully_shard(module, mesh=state.mesh(shards), **arguments)
    except NotImplementedError as error:  # for rows that TP and FSDP together do not divide
        raise ConfigError(
            f"torch {torch.__version__} cannot shard {type(module).__name__}: {str(error).rstrip('.')}; "
            "use other sizes of TP and FSDP, or a later torch"
        ) from error
    if (unit := module._get_fsdp_state()._fsdp_param_group) is not None:
        unit.reduce_scatter_reduce_op = dist.ReduceOp.SUM
        module.set_all_reduce_hook(functools.partial(_average, state.group(replicas), state.sizes[shards]))


def _policy(plan: FSDPPlanConfig, casts_inputs: bool, is_root: bool = False) -> MixedPrecisionPolicy:
    output = dtype_named(plan.output_dtype) if is_root else None
    return MixedPrecisionPolicy(dtype_named(plan.param_dtype), dtype_named(plan.reduce_dtype), output, casts_inputs)


def _expert_placement(shards: int, stack: Tensor) -> Shard:
    """FSDP cuts only the first axis unevenly. Weights divide along the second, and an adapter's rank need not."""
    return Shard(next((axis for axis in range(1, stack.ndim) if stack.shape[axis] % shards == 0), 0))


def experts_need_units(state: ParallelState) -> bool:
    """Experts that live on a single rank need no FSDP unit, which saves the unit's copies of their weights."""
    return state.sizes["edp"] * state.sizes["efsdp"] > 1


def shard_experts(experts: Mapping[str, nn.Module], plan: FSDPPlanConfig, state: ParallelState) -> None:
    if not experts_need_units(state):
        return
    arguments = {
        "mp_policy": _policy(plan, casts_inputs=False),  # the router's weights keep their precision
        "reshard_after_forward": plan.reshard_after_forward,
        "shard_placement_fn": functools.partial(_expert_placement, state.sizes["efsdp"]),
    }
    for module in experts.values():
        _shard(module, state, "edp", "efsdp", **arguments)


def _planned_units(model: nn.Module, plan: FSDPPlanConfig) -> dict[str, dict[str, Any]]:
    """Each unit's own arguments for `fully_shard`."""
    if not plan.apply_modules:
        layers = layers_of(model)
        ends = [name for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name == "lm_head"]
        return {name: {} for name in [*layers, *(e for e in ends if not any(is_within(e, layer) for layer in layers))]}
    patterns = plan.apply_modules if isinstance(plan.apply_modules, Mapping) else dict.fromkeys(plan.apply_modules)
    matching_modules(model, patterns, named("fsdp_plan.apply_modules"))  # reports all the bad patterns at once
    units = {}
    for pattern, arguments in patterns.items():
        if unknown := [key for key in arguments or () if key not in _UNIT_ARGUMENTS]:
            known = ", ".join(_UNIT_ARGUMENTS)
            raise PlanError(
                f"{named('fsdp_plan.apply_modules')} gives {pattern!r} the argument {unknown[0]}; use {known}"
            )
        for match in matching_modules(model, [pattern], named("fsdp_plan.apply_modules")).items():
            units.update({name: dict(arguments or {}) for name, _ in callable_parts(*match)})
    return units


def shard_dense(model: nn.Module, experts: Mapping[str, nn.Module], plan: FSDPPlanConfig, state: ParallelState) -> None:
    matched = matching_modules(model, plan.ignored_modules or (), named("fsdp_plan.ignored_modules"))
    ignored = [name for match in outermost(matched).items() for name, _ in callable_parts(*match)]
    planned = _planned_units(model, plan)
    tied = [names for names in parameter_names(model).values() if len(names) > 1]
    elsewhere = {parameter for module in experts.values() for parameter in module.parameters()}
    for name, module in reversed(list(model.named_modules())):  # children first
        if (name and name not in planned and name not in ignored) or any(is_within(name, e) for e in experts):
            continue
        if any(len({is_within(alias, name) for alias in names}) > 1 for names in tied):
            if name in ignored:
                warnings.warn(f"{name} is tied to another module, so it is sharded, though ignored", stacklevel=3)
            continue  # tied weights belong to a unit that holds all their users
        arguments = {
            # The engine casts the model's own inputs: FSDP would round a count of tokens too.
            "mp_policy": _policy(plan, casts_inputs=bool(name) and plan.cast_forward_inputs, is_root=not name),
            "reshard_after_forward": bool(name) and plan.reshard_after_forward,
            "ignored_params": {parameter for parameter in module.parameters() if parameter in elsewhere},
            **planned.get(name, {}),
        }
        is_whole = any(is_within(name, outer) for outer in ignored)
        _shard(module, state, *(("replica", "unsharded") if is_whole else ("dp", "fsdp")), **arguments)
    _set_prefetch(model, plan)


def units_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _set_prefetch(model: nn.Module, plan: FSDPPlanConfig) -> None:
    """The prefetch counts are in outermost units. Each is prefetched with the units inside it, such as its experts."""
    units: dict[str, Any] = {
        name: module for name, module in model.named_modules() if name and isinstance(module, FSDPModule)
    }
    subtrees = [units_of(unit) for unit in outermost(units).values()]
    for index, (unit, *inner) in enumerate(subtrees):
        if count := plan.num_to_forward_prefetch:
            unit.set_modules_to_forward_prefetch(sum(subtrees[index + 1 :][:count], inner))
        if count := plan.num_to_backward_prefetch:
            unit.set_modules_to_backward_prefetch(sum(subtrees[:index][::-1][:count], inner))
