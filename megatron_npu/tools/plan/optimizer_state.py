"""The optimizer's state on the replica that has most of it."""

from collections import Counter, defaultdict

from megatron_npu.core.optimizer import MegatronOptimizer
from megatron_npu.core.optimizer.matrix_assignment import Span
from megatron_npu.core.runtime.collectives import Group


def fullest_state_bytes(optimizer: MegatronOptimizer) -> tuple[int, int]:
    """On the device and on the host. Under Muon, the replica that owns the embedding keeps one moment more for it."""
    on_device, on_host = optimizer.held_bytes()
    if optimizer.muon is None:
        return on_device, on_host
    under_adam: dict[Group, Counter[int]] = defaultdict(Counter)
    for bucket in (bucket for chunk in optimizer.chunks for bucket in chunk.buckets if bucket.is_sharded):
        for param, start in bucket.starts.items():
            if param not in optimizer.muon.params:
                for rank, piece in Span(bucket, start, start + param.numel()).by_holder(param.numel()):
                    under_adam[bucket.group][rank] += piece.size
    elements = sum(max(counts.values()) - counts[group.rank] for group, counts in under_adam.items())
    more = elements * (2 if optimizer.features.o2_optimizer else 4)
    return (on_device, on_host + more) if optimizer.features.swap_optimizer else (on_device + more, on_host)
