"""Activation recomputation by hooks, which leave the modules and their names as they are."""

from torch import nn
from torch.distributed._composable import checkpoint

from megatron_npu.core.fsdp2.config import PlanError
from megatron_npu.core.fsdp2.patterns import matching_modules
from megatron_npu.core.fsdp2.structure import callable_parts, layers_of, outermost
from megatron_npu.errors import named


def apply_recompute(model: nn.Module, patterns: list[str]) -> None:
    chosen = matching_modules(model, patterns, named("recompute_plan")) if patterns else layers_of(model)
    if not chosen:
        raise PlanError(
            f"{type(model).__name__} has no list of layers; name what to recompute in {named('recompute_plan')}"
        )
    for match in outermost(chosen).items():
        for _, module in callable_parts(*match):
            checkpoint(module)
