"""Which keys a query sees, and the blocks in which a kernel can compute that without a square mask."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Runs = tuple[range, ...]  # the positions in the whole sequence of a tensor's tokens, in their order


@dataclasses.dataclass(frozen=True)
class Pattern:
    """All that attention takes beside its queries, keys and values.

    Causal queries that are fewer than the keys stand at their end. With a `window`, query i sees key j only if
    0 <= i - j < window.

    A `mask` [b, 1, s, s] hides where it is True, and replaces the causal one; [b, 1, 1, s] hides keys beside it.
    `documents` replace the mask. They are the lengths of runs that attend only to themselves, over the batch's
    sequences laid end to end.

    `sinks` [heads] are logits that join each softmax and have no value. A `cap` c turns a score s into c tanh(s / c).
    """

    scale: float
    causal: bool = True
    window: int | None = None
    documents: Sequence[int] | None = None
    mask: Tensor | None = None
    sinks: Tensor | None = None
    cap: float | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.window is not None and not (self.causal and self.window >= 1):
            raise ValueError(f"the window is {self.window}; give 1 or more keys, and causal attention")
        if self.cap is not None and not self.cap > 0:
            raise ValueError(f"the cap on scores is {self.cap}; give a number above 0, or None")

    @property
    def has_square_mask(self) -> bool:
        return self.documents is None and self.mask is not None and self.mask.shape[-2] > 1

    def keywords(self) -> dict[str, Any]:
        """For a call of the op. A window, sinks and a cap are named only if set, as a user's op may not know them."""
        optional = "window", "sinks", "cap"
        return {name: value for name, value in vars(self).items() if value is not None or name not in optional}

    def check(self, tokens: int, heads: int) -> None:
        """`tokens` counts those of the batch's whole sequences."""
        if self.documents is not None and sum(self.documents) != tokens:
            raise ValueError(f"the documents have {sum(self.documents)} tokens; give lengths that sum to {tokens}")
        if self.sinks is not None and self.sinks.shape != (heads,):
            raise ValueError(f"the sinks have the shape {list(self.sinks.shape)}; give one for each of {heads} heads")

    def blocks(self, queries: Runs, keys: Runs) -> "tuple[Block, ...]":
        """Each visible pair of a query and a key lies in one of them. What is wholly hidden lies in none."""
        causal = self.window is not None or (self.causal and not self.has_square_mask)
        return _blocks(queries, keys, tuple(self.documents or ()), causal, self.window)


@dataclasses.dataclass(frozen=True)
class Band:
    """What is visible inside a block. The last query stands at the last key, and every query sees some key."""

    causal: bool = False  # no key after its own place
    before: int | None = None  # at most this many keys before its own place
    documents: tuple[int, ...] | None = None  # the block is square, and the band holds within each of these


@dataclasses.dataclass(frozen=True)
class Block:
    queries: slice
    keys: slice
    band: Band


def _with_itself(run: range, ends: list[int], causal: bool, window: int | None) -> Band:
    inner = ends[bisect.bisect_right(ends, run.start) : bisect.bisect_left(ends, run.stop)]
    lengths = tuple(end - start for start, end in itertools.pairwise([run.start, *inner, run.stop]))
    before = window - 1 if window and window < max(lengths) else None
    return Band(causal, before, lengths if inner else None)


def _overlap(run: range, start: int, stop: int) -> range:
    return range(max(run.start, start), min(run.stop, stop))


def _visible(
    queries: range, keys: range, ends: list[int], causal: bool, window: int | None
) -> Iterator[tuple[range, range, Band]]:
    if queries == keys:
        yield queries, keys, _with_itself(queries, ends, causal, window)
        return
    if ends:  # two runs can share only the document in which the later one starts
        index = bisect.bisect_right(ends, max(queries.start, keys.start))
        queries, keys = (_overlap(run, ends[index - 1] if index else 0, ends[index]) for run in (queries, keys))
    if causal:
        queries, keys = _overlap(queries, keys.start, queries.stop), _overlap(keys, keys.start, queries.stop)
    if window:
        keys = _overlap(keys, queries.start - window + 1, keys.stop)
        queries = _overlap(queries, queries.start, keys.stop + window - 1)
    if not (queries and keys):
        return
    causal = causal and keys[-1] > queries[0]
    if not window or queries[-1] - keys[0] < window:
        yield queries, keys, Band(causal)
        return
    if len(queries) > len(keys):  # flash attention takes a window only if the queries are no more than the keys
        yield range(queries.start, keys.start + window), keys, Band()
        queries = range(keys.start + window, queries.stop)
    yield queries, keys, Band(causal, window - 1 - (queries.stop - keys.stop))


def _joined(first: Block, second: Block) -> Block | None:
    """Two neighbours that hide nothing take one call."""
    if first.band == second.band == Band():
        if first.keys == second.keys and first.queries.stop == second.queries.start:
            return Block(slice(first.queries.start, second.queries.stop), first.keys, Band())
        if first.queries == second.queries and first.keys.stop == second.keys.start:
            return Block(first.queries, slice(first.keys.start, second.keys.stop), Band())
    return None


def _with_shifts(runs: Runs) -> list[tuple[range, int]]:
    """Each run, and what turns its positions into indices of the tensor."""
    firsts = itertools.accumulate(map(len, runs), initial=0)
    return [(run, first - run.start) for run, first in zip(runs, firsts, strict=False) if run]


@functools.lru_cache(maxsize=1024)  # all layers of a micro-batch share them
def _blocks(
    queries: Runs, keys: Runs, documents: tuple[int, ...], causal: bool, window: int | None
) -> tuple[Block, ...]:
    ends = list(itertools.accumulate(filter(None, documents)))
    blocks: list[Block] = []
    for (query_run, down), (key_run, across) in itertools.product(_with_shifts(queries), _with_shifts(keys)):
        for rows, columns, band in _visible(query_run, key_run, ends, causal, window):
            places = slice(rows.start + down, rows.stop + down), slice(columns.start + across, columns.stop + across)
            blocks.append(Block(*places, band))
            if len(blocks) > 1 and (both := _joined(*blocks[-2:])):
                blocks[-2:] = [both]
    return tuple(blocks)
