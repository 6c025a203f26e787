"""Which keys a query sees, and the blocks in which a kernel can compute that without a square mask."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Runs = tuple[range, ...]  # the positions of a tensor's tokens in the whole sequence, as ranges


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The arguments of attention other than its queries, keys and values.

    If there are fewer causal queries than keys, the queries are aligned with the last keys. With a `window`, query i
    sees key j only if 0 <= i - j < window.

    A `mask` hides where it is True. A mask of [b, 1, s, s] replaces the causal mask, and a mask of [b, 1, 1, s] hides
    keys in addition to it. `documents` replaces the mask. It holds the lengths of the documents in the batch's
    concatenated sequences, and each document attends only to itself.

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
        """The op's keywords. Unset windows, sinks and caps are left out, as a user's op may not accept them."""
        optional = "window", "sinks", "cap"
        return {name: value for name, value in vars(self).items() if value is not None or name not in optional}

    def check(self, tokens: int, heads: int) -> None:
        """`tokens` is the number of tokens in the batch's whole sequences."""
        if self.documents is not None and sum(self.documents) != tokens:
            raise ValueError(f"the documents have {sum(self.documents)} tokens; give lengths that sum to {tokens}")
        if self.sinks is not None and self.sinks.shape != (heads,):
            raise ValueError(f"the sinks have the shape {list(self.sinks.shape)}; give one for each of {heads} heads")

    def blocks(self, queries: Runs, keys: Runs) -> "tuple[Block, ...]":
        """Blocks that cover each visible pair of a query and a key once. Fully masked regions get no block."""
        causal = self.window is not None or (self.causal and not self.has_square_mask)
        return _blocks(queries, keys, tuple(self.documents or ()), causal, self.window)


@dataclasses.dataclass(frozen=True)
class Band:
    """What is visible inside a block. The last query is aligned with the last key, and every query sees some key."""

    causal: bool = False  # a query sees no key after its own position
    before: int | None = None  # a query sees at most this many keys before its own position
    documents: tuple[int, ...] | None = None  # if set, the block is square, and the band applies within each document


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
    """One block in place of two adjacent unmasked ones, which saves a kernel call. None if they cannot be joined."""
    if first.band == second.band == Band():
        if first.keys == second.keys and first.queries.stop == second.queries.start:
            return Block(slice(first.queries.start, second.queries.stop), first.keys, Band())
        if first.queries == second.queries and first.keys.stop == second.keys.start:
            return Block(first.queries, slice(first.keys.start, second.keys.stop), Band())
    return None


def _with_shifts(runs: Runs) -> list[tuple[range, int]]:
    """Each range, with the offset from its positions to the tensor's indices."""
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
