"""A dataset as a run reads it: without an end, and on from the position that a checkpoint holds."""

import functools
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.datasets.index_cache import build_in_turns
from megatron_npu.core.datasets.position import ResumedDataset, has_positions

Position = dict[str, Any] | None
SPLITS = ("train", "valid", "test")


class Samples:
    """Any map-style dataset, which starts again at its end. Every rank must make the same calls."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @functools.cached_property
    def per_epoch(self) -> int:
        return 0 if self.dataset is None else len(self.dataset)

    def resume(self, position: Position, consumed: int, end: int) -> list[str]:
        """Prepare samples `consumed` to `end`. Returns what has changed since `position` was stored."""
        data = self.dataset
        resumed = build_in_turns(lambda: ResumedDataset(data, consumed, end, position) if has_positions(data) else None)
        if resumed is None:
            return []
        self.dataset = resumed
        return resumed.changes

    def position(self, consumed: int) -> Position:
        return self.dataset.state_dict(consumed) if isinstance(self.dataset, ResumedDataset) else None

    def __getitem__(self, number: int) -> Any:
        return self.dataset[number % len(self.dataset)]


def by_split(datasets: Sequence[Any]) -> dict[str, Samples]:
    """Validation and test are left out if they have no data."""
    present = [(split, x) for split, x in zip(SPLITS, datasets, strict=True) if x is not None or split == "train"]
    return {split: data if isinstance(data, Samples) else Samples(data) for split, data in present}
