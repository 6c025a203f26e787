"""Wraps a dataset for a run: it repeats without end, and resumes from the position in a checkpoint."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.datasets.index_cache import build_in_turns
from megatron_npu.core.datasets.position import ResumedDataset, has_positions
from megatron_npu.training.data.provenance import Corpus, corpora_of, documents_of

Position = dict[str, Any] | None
SPLITS = ("train", "valid", "test")
_MOST_NAMED = 6


class Samples:
    """Any map-style dataset, which starts again at its end. Every rank must make the same calls."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = self._whole = dataset

    @functools.cached_property
    def per_epoch(self) -> int:
        return 0 if self.dataset is None else len(self.dataset)

    def resume(self, position: Position, consumed: int, end: int) -> list[str]:
        """Prepare samples `consumed` to `end`. Returns what has changed since `position` was stored."""
        data = self._whole = self._whole if isinstance(self.dataset, ResumedDataset) else self.dataset
        resumed = build_in_turns(lambda: ResumedDataset(data, consumed, end, position) if has_positions(data) else None)
        if resumed is None:
            return []
        self.dataset = resumed
        return resumed.changes

    def position(self, consumed: int) -> Position:
        return self.dataset.state_dict(consumed) if isinstance(self.dataset, ResumedDataset) else None

    def __getitem__(self, number: int) -> Any:
        return self.dataset[number % len(self.dataset)]

    @functools.cached_property
    def corpora(self) -> list[Corpus]:
        return build_in_turns(lambda: corpora_of(self.dataset))

    def only_first(self, count: int) -> "Samples":
        """The first `count` samples, and after them fillers that take no loss, for whole batches on any layout."""
        return Samples(_Filled(self, count))

    def index_of(self, number: int) -> int:
        """An index that is equal for numbers that give the same sample. A dataset may define a method of this name."""
        number %= len(self.dataset)
        return self.dataset.index_of(number) if hasattr(self.dataset, "index_of") else number

    def first_reads(self, numbers: range) -> list[int]:
        """The numbers whose sample has not already appeared earlier in `numbers`."""
        firsts: dict[int, int] = {}
        for number in numbers:
            firsts.setdefault(self.index_of(number), number)
        return list(firsts.values())

    def documents_of(self, number: int) -> tuple[str, list[int]] | None:
        return documents_of(self.dataset, number % len(self.dataset))

    def describe(self, numbers: range) -> tuple[str, dict[str, list[int]]]:
        """Where these samples come from: a phrase to append to a message, and the document numbers by corpus."""
        found: dict[str, set[int]] = {}
        for corpus, documents in filter(None, map(self.documents_of, numbers)):
            found.setdefault(corpus, set()).update(documents)
        by_corpus = {corpus: sorted(documents) for corpus, documents in found.items()}
        parts = [f"{corpus} (documents {_first_of(documents)})" for corpus, documents in by_corpus.items()]
        return f", from {_first_of(parts)}" * bool(parts), by_corpus


class _Filled:
    def __init__(self, samples: Samples, count: int) -> None:
        self.samples, self.count = samples, count

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, number: int) -> Any:
        sample = self.samples[number % self.count]
        return sample if number < self.count else _without_loss(sample)


def _without_loss(sample: Any) -> Any:
    if not isinstance(sample, dict):
        return sample
    return {name: part * 0 if name == "loss_mask" else _without_loss(part) for name, part in sample.items()}


def _first_of(items: Sequence[Any]) -> str:
    rest = len(items) - _MOST_NAMED
    return ", ".join(map(str, items[:_MOST_NAMED])) + f" and {rest} more" * (rest > 0)


def by_split(datasets: Sequence[Any]) -> dict[str, Samples]:
    """Validation and test are left out if they have no data."""
    present = [(split, x) for split, x in zip(SPLITS, datasets, strict=True) if x is not None or split == "train"]
    return {split: data if isinstance(data, Samples) else Samples(data) for split, data in present}
