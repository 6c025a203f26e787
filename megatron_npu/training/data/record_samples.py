"""Samples made of whole records, for fine-tuning."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import DataError
from megatron_npu.training.data.chats.chat import Example
from megatron_npu.training.data.examples import NO_LOSS, Encoder
from megatron_npu.training.data.preprocessing.records import read_values
from megatron_npu.training.data.provenance import Corpus
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.data.tally import Tally
from megatron_npu.training.data.tuning.rows import Row

_RECORDS_PER_EXCHANGE = 2**14
_ENCODER_VERSION = 2  # stored in the data position; version 1 did not store it
_CORPUS = "data.dataset"

Rows = list[list[Example]]


def tokenize_records(
    files: Sequence[Path], chosen: Callable[[int], range], encoder: Encoder, cutoff: int, vocabulary: int
) -> tuple[list[Example], Tally]:
    """The examples of the records in `chosen(count)`, cut to length. The sides of a pair follow each other.

    The ranks divide the work among them, and every rank gets all the examples.
    """

    def records() -> Iterator[tuple[str, Any]]:
        for path, counted in zip(files, counts, strict=True):
            for record in itertools.islice(
                read_values(path, warns=False, drops_nulls=not encoder.schema.is_legacy), counted
            ):
                counted -= 1
                yield record
            if counted:
                raise DataError(f"{path} lost {counted} records while it was read; restore it, and start again")

    def encode(place: str, record: Any, tally: Tally) -> Iterator[Example]:
        found = encoder.examples(place, record, tally)
        if (highest := max(int(example.ids.max(initial=0)) for example in found)) >= vocabulary:
            raise DataError(
                f"{place} has the token id {highest}, outside the model's vocabulary of {vocabulary}; "
                "give model.tokenizer_name_or_path the model's own tokenizer"
            )
        for sides in [found] if encoder.schema.pairs else [[example] for example in found]:
            cut = [side.keeping(np.arange(min(len(side.ids), cutoff))) for side in sides]
            if all(side.is_target.any() for side in cut):
                tally.cut += any(len(side.ids) > cutoff for side in sides)
                yield from cut
            else:
                is_late = all(side.is_target.any() for side in sides)
                tally.skip(f"as too long for data.cutoff_len {cutoff}" if is_late else NO_LOSS, place)

    with fail_together():
        counts = [sum(1 for _ in read_values(path)) for path in files]
        count = len(wanted := chosen(sum(counts)))
    if len(set(ranks.gather_on_all(count))) > 1:
        raise DataError("the ranks find different numbers of records in data.dataset; give every node the same files")
    examples, stream, total = list[Example](), itertools.islice(records(), wanted.start, None), Tally(count)
    for first in range(0, count, _RECORDS_PER_EXCHANGE):
        with fail_together():
            chunk = list(itertools.islice(stream, min(_RECORDS_PER_EXCHANGE, count - first)))
            share = -(-len(chunk) // ranks.count())
            tally = Tally()
            own = [each for record in chunk[ranks.rank() * share :][:share] for each in encode(*record, tally)]
        for part, counts_of_part in ranks.gather_on_all((own, tally)):
            examples += part
            total.add(counts_of_part)
    if not examples and wanted.start == 0:  # a held-out share may be empty
        raise DataError(
            f"none of the {count} records of data.dataset has anything to learn within its first {cutoff} tokens; "
            "add records with a text or a response, or raise data.cutoff_len"
        )
    return examples, total


def pack(examples: Iterable[Example], length: int) -> list[list[Example]]:
    """Consecutive examples, as many as fit."""
    rows, room = list[list[Example]](), 0
    for example in examples:
        if len(example.ids) > room:
            rows.append([])
            room = length
        rows[-1].append(example)
        room -= len(example.ids)
    return rows


def _fingerprint(rows: Rows, seed: int | None) -> str:
    digest = hashlib.sha256(f"{seed} {len(rows)}".encode())
    for example in itertools.chain.from_iterable(rows):
        digest.update(example.ids.astype("<i4").tobytes() + example.is_target.tobytes())
    return digest.hexdigest()[:32]


def is_legacy_position(position: dict[str, Any]) -> bool:
    """Whether the data position comes from a run on records that release 0.1.0 started."""
    return "records" in position and "encoder" not in position


class RecordSamples(Samples):
    """Repeats `rows` without end. `seed` shuffles each epoch differently, and None keeps the order.

    `is_legacy` means that the rows were encoded as in release 0.1.0, to resume a run of that release.
    """

    def __init__(self, rows: Rows, per_epoch: int, seed: int | None, is_legacy: bool = False) -> None:
        self.rows, self.per_epoch, self.seed, self._first = rows, per_epoch, seed, 0
        self._is_legacy = is_legacy
        self._order = functools.lru_cache(2)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        count = len(self.rows)
        return np.arange(count) if self.seed is None else np.random.RandomState([self.seed, epoch]).permutation(count)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return _fingerprint(self.rows, self.seed)

    def has(self, position: dict[str, Any]) -> bool:
        """Whether the position was saved for exactly these rows and this seed."""
        return position.get("records") == self._fingerprint

    def resume(self, position: dict[str, Any] | None, consumed: int, end: int) -> list[str]:
        if position is None:
            return []
        if self.has(position):  # an epoch's length may have changed with the batch
            self._first = consumed - position["epoch"] * self.per_epoch - min(position["index"], self.per_epoch)
            return []
        self._first = consumed
        return ["the records start afresh, as they or the keys that cut and order them have changed"]

    def position(self, consumed: int) -> dict[str, Any]:
        epoch, index = divmod(consumed - self._first, self.per_epoch)
        position = {"records": self._fingerprint, "epoch": epoch, "index": index}
        return position if self._is_legacy else position | {"encoder": _ENCODER_VERSION}

    def _sample(self, index: int) -> dict[str, Any]:
        return Row.of(self.rows[index]).sample()

    def index_of(self, number: int) -> int:
        epoch, index = divmod(number - self._first, self.per_epoch)
        return int(self._order(epoch)[index])

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self._sample(self.index_of(number))

    def distinct(self) -> Sequence[dict[str, Any]]:
        """Each sample once, in the order of the files."""
        return _EachOnce(self._sample, len(self.rows))

    @functools.cached_property
    def corpora(self) -> list[Corpus]:
        return [Corpus(_CORPUS, self.distinct(), 1)]

    def documents_of(self, number: int) -> tuple[str, list[int]]:
        return _CORPUS, [self.index_of(number)]


class PairSamples(RecordSamples):
    """Each row is a chosen and a rejected example. The samples are those of `record_datasets` for pairs."""

    def _sample(self, index: int) -> dict[str, Any]:
        chosen, rejected = (Row.of([side]).sample() for side in self.rows[index])
        return {"chosen": chosen, "rejected": rejected}


class _EachOnce(Sequence[dict[str, Any]]):
    def __init__(self, sample: Callable[[int], dict[str, Any]], count: int) -> None:
        self._sample, self._numbers = sample, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return list(map(self._sample, chosen)) if isinstance(chosen, range) else self._sample(chosen)
