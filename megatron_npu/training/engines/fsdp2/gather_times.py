"""Times the waits for FSDP's gathers in the forward pass. torch starts them itself, in a hook of each unit."""

import contextlib
from typing import Any

from torch import nn

from megatron_npu.core.fsdp2.sharding import units_of
from megatron_npu.core.runtime import phases


def time_gathers(model: nn.Module) -> None:
    """Add timing hooks around FSDP's pre-forward hook. Call it right after sharding, while that hook is the first."""
    waiting = contextlib.ExitStack()

    def begin(*_: Any) -> None:
        waiting.enter_context(phases.phase(phases.Transfer("fsdp", "gather")))

    def end(*_: Any) -> None:
        waiting.close()

    for unit in units_of(model):
        gathering = next(iter(unit._forward_pre_hooks))
        unit.register_forward_pre_hook(end, prepend=True)
        unit._forward_pre_hooks.move_to_end(gathering, last=False)  # the model's own hooks count as its compute
        unit.register_forward_pre_hook(begin, prepend=True)
