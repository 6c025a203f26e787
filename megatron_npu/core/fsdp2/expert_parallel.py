"""Finding a model's experts, and spreading them over the ranks."""

import warnings
from collections.abc import Iterator, Mapping

from torch import nn

from megatron_npu.core.fsdp2.config import EPPlanConfig, ParallelEngineConfig, PlanError, dtype_named
from megatron_npu.core.fsdp2.experts import (
    CustomExperts,
    ParallelExperts,
    RoutedExperts,
    is_stacked_experts,
)
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.patterns import is_within, matching_modules
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.errors import named


def _to_spread(model: nn.Module, plan: EPPlanConfig, ep: int, efsdp: int) -> dict[str, nn.Module]:
    if plan.apply_modules:
        chosen = matching_modules(model, plan.apply_modules, named("ep_plan.apply_modules"))
    else:
        chosen = {name: m for name, m in model.named_modules() if is_stacked_experts(m) or name.endswith(".experts")}
    if not chosen:
        raise PlanError(
            f"{type(model).__name__} has no experts; name them in {named('ep_plan.apply_modules')}, or set "
            f"{named('expert_parallel_size')} and {named('expert_fully_shard_parallel_size')} to 1"
        )
    if efsdp == 1 or not plan.apply_efsdp_modules:
        return chosen
    # A pattern may name a whole MoE block. Its router stays with the dense parameters.
    blocks = matching_modules(model, plan.apply_efsdp_modules, named("ep_plan.apply_efsdp_modules"))
    covered = {name: module for name, module in chosen.items() if any(is_within(name, block) for block in blocks)}
    if not covered or (ep > 1 and len(covered) < len(chosen)):
        left_out = next(name for name in chosen if name not in covered)
        raise PlanError(
            f"{named('ep_plan.apply_efsdp_modules')} leaves out {left_out}; add it, or leave the list empty"
        )
    return covered


def _problems(modules: Mapping[str, nn.Module], is_custom: bool, ep: int, efsdp: int) -> Iterator[str]:
    for name, module in modules.items():
        own = list(module.parameters(recurse=False))
        is_stacks = len({p.shape[:1] for p in own}) == 1 and len(own) == len(list(module.parameters()))
        if not (is_stacks if is_custom else is_stacked_experts(module)):
            yield (
                f"{name} is a {type(module).__name__}, which cannot be spread over ranks. Name the module that holds "
                "all experts as gate_up_proj and down_proj, [experts, ...], as transformers 5 builds them; other "
                f"stacks of weights need a function as {named('ep_plan.dispatcher')}"
            )
            return
        yield from divisibility_problems("the number of experts", len(own[0]), named("expert_parallel_size"), ep)
        for key, stack in module.named_parameters():
            rows = stack.shape[1] if stack.ndim > 1 else 1
            yield from divisibility_problems(f"axis 1 of {key}", rows, named("expert_fully_shard_parallel_size"), efsdp)


def apply_expert_parallel(
    model: nn.Module, config: ParallelEngineConfig, state: ParallelState
) -> dict[str, RoutedExperts]:
    """Returns the modules that live on the expert meshes. Other experts stay dense, and get the grouped kernels."""
    plan, ep, efsdp = config.ep_plan, state.sizes["ep"], state.sizes["efsdp"]
    chosen = _to_spread(model, plan, ep, efsdp) if ep * efsdp > 1 else {}
    if problems := list(dict.fromkeys(_problems(chosen, callable(plan.dispatcher), ep, efsdp))):
        raise PlanError(*problems)
    if plan.dispatcher == "mc2" and ep > 1:
        warnings.warn(
            f"{named('ep_plan.dispatcher')} 'mc2' runs as 'fused': transfers overlap the matmuls", stacklevel=3
        )
    spread: dict[str, RoutedExperts] = {}
    dtype = dtype_named(config.fsdp_plan.param_dtype)
    for name, module in list(model.named_modules()):
        place = state if name in chosen else None
        replacement: RoutedExperts
        if place and callable(plan.dispatcher):
            replacement = CustomExperts(module, name, place, dtype)
            replacement.dispatcher = plan.dispatcher
        elif is_stacked_experts(module):
            replacement = ParallelExperts(module, name, place, dtype)
        else:
            continue
        model.set_submodule(name, replacement)
        if place:
            spread[name] = replacement
    return spread
