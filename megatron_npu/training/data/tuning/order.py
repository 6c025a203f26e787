"""Splits and the order of records, as MindSpeed-LLM has them, and blends."""

import itertools
from collections.abc import Sequence

import numpy as np

from megatron_npu.core.datasets.helpers import build_blending_indices
from megatron_npu.core.datasets.utils import normalize


def split_ranges(count: int, shares: Sequence[float]) -> list[range]:
    """Each split's size is rounded, and the first split with a share above 0 absorbs the difference."""
    sizes = [round(share * count) for share in shares]
    sizes[next(index for index, share in enumerate(shares) if share)] += count - sum(sizes)
    edges = (max(edge, 0) for edge in itertools.accumulate(sizes, initial=0))
    return [range(start, end) for start, end in itertools.pairwise(edges)]


class Epochs:
    """The numbers below `count`, reshuffled for each epoch, without end. A `seed` of None keeps them in order.

    One random stream shuffles the epochs in sequence. Only the current epoch is stored, so reading an earlier epoch
    replays the stream from the start.
    """

    def __init__(self, count: int, seed: int | None, multiple: int = 1) -> None:
        self._count, self._seed, self.length = count, seed, -(-count // multiple) * multiple
        self._rewind()

    def _rewind(self) -> None:
        self._random, self._epoch, self._order = np.random.RandomState(self._seed or 0), -1, np.empty(0, np.int64)

    def __getitem__(self, number: int) -> int:
        epoch, index = divmod(number, self.length)
        if self._seed is None:
            return index % self._count
        if epoch < self._epoch:
            self._rewind()
        while self._epoch < epoch:
            self._epoch, self._order = self._epoch + 1, self._random.permutation(self.length)
        return int(self._order[index]) % self._count


class WeightedEpochs:
    """Interleaves parts of these sizes, each with epochs of its own. It numbers their records end to end."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int | None, length: int) -> None:
        self._parts, self._starts = [Epochs(size, seed) for size in sizes], [0, *itertools.accumulate(sizes)]
        self._choices, self._numbers = build_blending_indices(normalize(weights), length)
        self.length = length

    def __getitem__(self, number: int) -> int:
        part = self._choices[number]
        return self._starts[part] + self._parts[part][int(self._numbers[number])]
