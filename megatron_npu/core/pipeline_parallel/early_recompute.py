"""What --recompute-in-advance and --recompute-in-bubble ask of a schedule."""

import functools
from typing import Any

from megatron_npu.core.features import features_of
from megatron_npu.core.pipeline_parallel.orders import Pass, Schedule


def recomputes_ahead(config: Any) -> bool:
    """Whether a rank recomputes while it waits for a gradient."""
    features = features_of(config)
    return features.recompute_in_advance or features.recompute_in_bubble


def dropped_passes(schedule: Schedule, rank: int, config: Any) -> frozenset[Pass]:
    """The forward passes that save only their chunk's input under `recompute_in_bubble`, and their backward passes."""
    is_wanted = features_of(config).recompute_in_bubble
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
