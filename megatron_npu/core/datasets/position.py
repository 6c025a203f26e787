"""Tracks how far each corpus has been read, so that a run can resume with another blend or another length."""

import copy
import dataclasses
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from megatron_npu.core.datasets.blended_dataset import BlendedDataset
from megatron_npu.core.datasets.gpt_dataset import GPTDataset
from megatron_npu.core.datasets.utils import normalize
from megatron_npu.errors import named

_CHUNK = 1 << 22


def _parts_of(dataset: Any) -> list[Any]:
    return dataset.datasets if isinstance(dataset, BlendedDataset) else [dataset]


def has_positions(dataset: Any) -> bool:
    """Whether a ResumedDataset can be made of it. Any other dataset's position is the count of samples consumed."""
    return all(isinstance(part, GPTDataset) and not part.config.mock for part in _parts_of(dataset))


class _Stream:
    """All samples that a run reads from one corpus: a concatenation of "orders", each a shuffled GPTDataset.

    The shuffle depends on the requested number of samples. An order is therefore always rebuilt with its original size,
    and a lengthened run appends a new order.
    """

    def __init__(self, part: GPTDataset, sizes: list[int | None]) -> None:
        self.part = part
        self.orders: list[GPTDataset] = []
        for size in sizes:
            self.append(size)

    def append(self, size: int | None) -> None:
        part = self.part
        if not self.orders and size == part.num_samples:
            self.orders.append(part)
            return
        config = copy.copy(part.config)
        config.random_seed = (config.random_seed + 0x9E3779B9 * len(self.orders)) % 2**32
        self.orders.append(type(part)(part.dataset, part.dataset_path, part.indices, size, part.index_split, config))

    def __len__(self) -> int:
        return sum(map(len, self.orders))

    def locate(self, number: int) -> tuple[GPTDataset, int]:
        number %= len(self)  # a loader reads ahead, beyond the run's end
        for order in self.orders:
            if number < len(order):
                break
            number -= len(order)
        return order, number


@dataclasses.dataclass
class _Blend:
    names: list[str]
    asked_weights: list[float]
    weights: list[float]
    step: int  # items taken from this blend


class ResumedDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Samples `consumed` to `end` of a run, indexed by those numbers. `state` is the saved `state_dict(consumed)`.

    Without a state, the samples are those of `dataset`, as in Megatron. `changes` lists how the data differs from the
    state.
    """

    def __init__(self, dataset: Any, consumed: int, end: int, state: dict[str, Any] | None = None) -> None:
        parts, self._is_blend = _parts_of(dataset), isinstance(dataset, BlendedDataset)
        names = _unique([part.fingerprint() for part in parts])
        asked = list(dataset.weights) if self._is_blend else [1.0]
        self._known: dict[str, Any] = state["corpora"] if state else {}
        entries = [
            self._known.get(name, {"read": 0, "orders": [part.num_samples]})
            for name, part in zip(names, parts, strict=True)
        ]
        self._streams = [_Stream(part, entry["orders"]) for part, entry in zip(parts, entries, strict=True)]
        read = np.array([entry["read"] for entry in entries], np.int64)

        self._blend = _Blend(**state["blend"]) if state else _Blend(names, asked, asked, consumed)
        self.changes: list[str] = []
        if (self._blend.names, self._blend.asked_weights) != (names, asked):
            weights = asked
            if all(part.num_samples is None for part in parts):  # blended by length, so that all end together
                weights = normalize([max(len(s) - n, 1) for s, n in zip(self._streams, read.tolist(), strict=True)])
            before, self._blend = self._blend, _Blend(names, asked, weights, 0)
            self.changes += self._describe(before, read.tolist())

        self._first_sample, self._end = consumed - self._blend.step, max(end, consumed + 1)
        if self._is_blend:
            self._index = dataset.index_for(self._blend.weights, self._end - self._first_sample)
        self._counted = 0, np.zeros(len(parts), np.int64)
        taken = self._taken(self._blend.step)
        self._read_before_blend = read - taken if state else read
        for stream, needed in zip(self._streams, self._read_at(self._end).tolist(), strict=True):
            if end > consumed and needed > len(stream):
                if state:
                    path, count = stream.part.dataset_path, len(stream)
                    self.changes.append(f"{path} starts again, in a new order, after its sample {count - 1}")
                stream.append(needed - len(stream))

    def _describe(self, before: _Blend, read: list[int]) -> list[str]:
        old = dict(zip(before.names, before.weights, strict=True))
        lines = []
        for name, weight, stream, first in zip(
            self._blend.names, self._blend.weights, self._streams, read, strict=True
        ):
            path = stream.part.dataset_path
            if name in self._known:
                lines.append(f"{path}: weight {old.get(name, 0):.4g} -> {weight:.4g}, goes on from its sample {first}")
            elif any(entry["path"] == str(path) for entry in self._known.values()):
                lines.append(
                    f"{path} starts afresh, as its contents, {named('--split')}, {named('--seq-length')} or "
                    f"{named('--seed')} have changed"
                )
            else:
                lines.append(f"{path} is new, with weight {weight:.4g}")
        paths = {str(stream.part.dataset_path) for stream in self._streams}
        gone = [self._known[name]["path"] for name in old if name not in self._blend.names]
        return lines + [f"{path} is left out, and its position is kept" for path in gone if path not in paths]

    def _taken(self, step: int) -> np.ndarray:
        """How many of the blend's first `step` items come from each corpus. It continues the last count if it can."""
        if not self._is_blend:
            return np.array([step], np.int64)
        done, counts = self._counted if self._counted[0] <= step else (0, 0 * self._counted[1])
        for first in range(done, step, _CHUNK):
            choices = self._index.arrays[0][first : min(first + _CHUNK, step)]
            counts = counts + np.bincount(choices, minlength=len(counts))
        self._counted = step, counts
        return counts

    def _read_at(self, consumed: int) -> np.ndarray:
        return self._read_before_blend + self._taken(consumed - self._first_sample)

    def state_dict(self, consumed: int) -> dict[str, Any]:
        corpora = {
            name: {
                "path": str(stream.part.dataset_path),
                "orders": [order.num_samples for order in stream.orders],
                "read": read,
            }
            for name, stream, read in zip(
                self._blend.names, self._streams, self._read_at(consumed).tolist(), strict=True
            )
        }
        blend = dataclasses.replace(self._blend, step=consumed - self._first_sample)
        return {"blend": dataclasses.asdict(blend), "corpora": self._known | corpora}

    def __len__(self) -> int:
        return self._end

    def _place(self, idx: int) -> tuple[Any, int]:
        """Which stream gives a sample, and its number there."""
        step = (idx - self._first_sample) % (self._end - self._first_sample)
        part, number = (array[step] for array in self._index.arrays) if self._is_blend else (0, step)
        return part, int(self._read_before_blend[part]) + int(number)

    def locate(self, idx: int) -> tuple[GPTDataset, int]:
        """The dataset that gives a sample, and its number there."""
        part, number = self._place(idx)
        return self._streams[part].locate(number)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        dataset, number = self.locate(idx)
        return {"dataset_id": self._place(idx)[0], **dataset[number]} if self._is_blend else dataset[number]


def _unique(names: list[str]) -> list[str]:
    """Adds a counter to each name, because a blend may list a corpus twice."""
    repeats: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    return [f"{name}-{next(repeats[name])}" for name in names]
