"""Recompute that a schedule steers: while a rank waits for a gradient, and of whole passes to bound its memory."""

import functools
from typing import Any

from megatron_npu.core.pipeline_parallel.orders import Pass, Schedule


def recomputes_ahead(config: Any) -> bool:
    """`config` may be a bare ModelParallelConfig, which has no features."""
    return hasattr(config, "features") and (config.features.recompute_in_advance or config.features.recompute_in_bubble)


def dropped_passes(schedule: Schedule, rank: int, config: Any) -> frozenset[Pass]:
    """Under `recompute_in_bubble`, the passes that keep only their chunk's input: both directions of each."""
    is_wanted = hasattr(config, "features") and config.features.recompute_in_bubble
    if not is_wanted or config.recompute_granularity == "full" or schedule.forward_only or schedule.ranks == 1:
        return frozenset()
    return _dropped(schedule, rank)


@functools.lru_cache(maxsize=64)
def _dropped(schedule: Schedule, rank: int) -> frozenset[Pass]:
    """Whenever more than ranks x chunks would be alive, the pass that is needed last is dropped."""
    passes, kept, dropped = schedule.passes(rank), set[Pass](), set[Pass]()
    order = {step: index for index, step in enumerate(passes)}
    for step in passes:
        kept.add(backward := step._replace(direction="backward"))  # a dropped pass is alive again for its backward
        if len(kept) > schedule.ranks * schedule.chunks:
            kept.remove(latest := max(kept, key=order.__getitem__))
            dropped |= {latest, latest._replace(direction="forward")}
        if step == backward:
            kept.remove(backward)
    return frozenset(dropped)
