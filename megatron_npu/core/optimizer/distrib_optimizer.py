"""The optimizer whose state and work are divided among the replicas of each parameter."""

from typing import Any

from torch.nn import Parameter

from megatron_npu.core.distributed.flat_buffer import Bucket
from megatron_npu.core.optimizer.optimizer import Entry, MegatronOptimizer
from megatron_npu.core.parameters.sharding import sharding_of


class DistributedOptimizer(MegatronOptimizer):
    """A rank updates only its range of each bucket, wherever that cuts the parameters, and gathers the rest."""

    def _share_weights(self, force_sync: bool = False) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=force_sync)

    def _placement(self, entry: Entry, param: Parameter, bucket: Bucket) -> dict[str, Any]:
        if not bucket.is_sharded:
            return {}
        # Megatron's replica ids count (pipeline, tensor, data) ranks. No other data rank has these elements.
        given = entry.replica_id
        copies = given if isinstance(given, tuple) and len(given) == 3 else sharding_of(param).replica_id
        span, shift = bucket.owned_span(param), bucket.owned.start - bucket.starts[param]
        is_whole = span.stop - span.start == param.numel()
        flattened_range = None if is_whole else slice(span.start + shift, span.stop + shift)
        return {"replica_id": (*copies[:2], 0), "flattened_range": flattened_range}
