"""The default strategies: main replicas write, and every rank reads for itself."""

from collections.abc import Callable

from megatron_npu.core.dist_checkpointing.boxes import ShardView
from megatron_npu.core.dist_checkpointing.mapping import is_main_replica
from megatron_npu.errors import CheckpointError


def check_backend(strategy: object, backend: str) -> None:
    if strategy not in (None, (backend, 1)):
        raise CheckpointError(f"The checkpoint strategy {strategy!r} is not supported; use ('{backend}', 1) or None.")


class TorchDistSaveShardedStrategy:
    """The arguments after `version` tune Megatron's writer, and change nothing here."""

    def __init__(
        self,
        backend: str = "torch_dist",
        version: int = 1,
        keep_only_main_replica: bool = True,
        thread_count: int = 2,
        cached_metadata: bool = False,
        separation_hint: str | None = None,
    ) -> None:
        check_backend((backend, version), "torch_dist")

    def choose_writes(self, boxes: list[ShardView]) -> list[ShardView]:
        """The boxes that this rank writes. Every rank calls this."""
        return [box for box in boxes if is_main_replica(box.shard.replica_id)]


class TorchDistLoadShardedStrategy:
    def choose_reads(self, boxes: list[ShardView]) -> tuple[list[ShardView], Callable[[], None]]:
        """The boxes that this rank reads, and a function that then fills the rest. Every rank calls both."""
        return boxes, lambda: None
