"""The default strategies: main replicas write, and every rank reads for itself."""

from collections.abc import Callable

from megatron_npu.core.dist_checkpointing.boxes import Box
from megatron_npu.core.dist_checkpointing.mapping import is_main_replica


class TorchDistSaveShardedStrategy:
    def choose_writes(self, boxes: list[Box]) -> list[Box]:
        """Those of this rank's boxes that it writes. Every rank calls this."""
        return [box for box in boxes if is_main_replica(box.shard.replica_id)]


class TorchDistLoadShardedStrategy:
    def choose_reads(self, boxes: list[Box]) -> tuple[list[Box], Callable[[], None]]:
        """The boxes that this rank reads, and a function that then fills the rest. Every rank calls both."""
        return boxes, lambda: None
