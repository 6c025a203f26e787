"""Samples made of whole records, for fine-tuning."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import DataError
from megatron_npu.training.data.examples import Encoder, Example
from megatron_npu.training.data.preprocessing.records import read_values
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.utils import print_rank_0

_RECORDS_PER_EXCHANGE = 2**14


def tokenize_records(
    files: Sequence[Path], chosen: Callable[[int], range], encoder: Encoder, cutoff: int, vocabulary: int
) -> list[Example]:
    """The examples of the records in `chosen(count)`, cut to length. The ranks share the work, and each gets all."""

    def records() -> Iterator[tuple[str, Any]]:
        for path, counted in zip(files, counts, strict=True):
            for record in itertools.islice(read_values(path, warns=False), counted):
                counted -= 1
                yield record
            if counted:
                raise DataError(f"{path} lost {counted} records while it was read; restore it, and start again")

    def encode(place: str, record: Any) -> list[Example]:
        found = encoder.examples(place, record)
        if (highest := max(int(example.ids.max(initial=0)) for example in found)) >= vocabulary:
            raise DataError(
                f"{place} has the token id {highest}, outside the model's vocabulary of {vocabulary}; "
                "give model.tokenizer_name_or_path the model's own tokenizer"
            )
        return found

    with fail_together():
        counts = [sum(1 for _ in read_values(path)) for path in files]
        count = len(wanted := chosen(sum(counts)))
    if len(set(ranks.gather_on_all(count))) > 1:
        raise DataError("the ranks find different numbers of records in data.dataset; give every node the same files")
    examples, stream, too_long = list[Example](), itertools.islice(records(), wanted.start, None), 0
    for first in range(0, count, _RECORDS_PER_EXCHANGE):
        with fail_together():
            chunk = list(itertools.islice(stream, min(_RECORDS_PER_EXCHANGE, count - first)))
            share = -(-len(chunk) // ranks.count())
            own = [each for record in chunk[ranks.rank() * share :][:share] for each in encode(*record)]
        for example in itertools.chain.from_iterable(ranks.gather_on_all(own)):
            too_long += len(example.ids) > cutoff
            examples.append(Example(example.ids[:cutoff].copy(), example.is_target[:cutoff].copy()))
    useful = [example for example in examples if example.is_target.any()]
    if not useful and wanted.start == 0:  # a held-out share may be empty
        raise DataError(
            f"none of the {count} records of data.dataset has anything to learn within its first {cutoff} tokens; "
            "add records with a text or a response, or raise data.cutoff_len"
        )
    if too_long:
        print_rank_0(f"warning: {too_long} of {len(examples)} examples are cut to data.cutoff_len, {cutoff} tokens")
    if len(useful) < len(examples):
        print_rank_0(f"warning: {len(examples) - len(useful)} examples are left out, as no token of theirs takes loss")
    return useful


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


class RecordSamples(Samples):
    """Epoch after epoch of `rows`, each epoch in an order of its own that only `seed` decides; None keeps the order."""

    def __init__(self, rows: list[list[Example]], per_epoch: int, seed: int | None) -> None:
        self.rows, self.per_epoch, self.seed, self._first = rows, per_epoch, seed, 0
        self._order = functools.lru_cache(2)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        count = len(self.rows)
        return np.arange(count) if self.seed is None else np.random.RandomState([self.seed, epoch]).permutation(count)

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.seed} {len(self.rows)}".encode())
        for example in itertools.chain.from_iterable(self.rows):
            digest.update(example.ids.astype("<i4").tobytes() + example.is_target.tobytes())
        return digest.hexdigest()[:32]

    def resume(self, position: dict[str, Any] | None, consumed: int, end: int) -> list[str]:
        if position is None:
            return []
        if position.get("records") == self._fingerprint:  # an epoch's length may have changed with the batch
            self._first = consumed - position["epoch"] * self.per_epoch - min(position["index"], self.per_epoch)
            return []
        self._first = consumed
        return ["the records start afresh, as they or the keys that cut and order them have changed"]

    def position(self, consumed: int) -> dict[str, Any]:
        epoch, index = divmod(consumed - self._first, self.per_epoch)
        return {"records": self._fingerprint, "epoch": epoch, "index": index}

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        epoch, index = divmod(number - self._first, self.per_epoch)
        row = self.rows[self._order(epoch)[index]]
        ids = torch.from_numpy(np.concatenate([example.ids for example in row])).long()
        is_target = torch.from_numpy(np.concatenate([example.is_target for example in row]))
        return {
            "tokens": ids,
            "labels": ids.roll(-1),
            "loss_mask": is_target.roll(-1),
            "position_ids": torch.cat([torch.arange(len(example.ids)) for example in row]),
        }
