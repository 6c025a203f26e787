"""Reads `_packed_` files, ours or MindSpeed-LLM's, with the labels that they store."""

import functools
import os
from collections.abc import Container

import numpy as np

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, get_bin_path, get_idx_path
from megatron_npu.errors import DataError
from megatron_npu.training.data.tuning.rows import NO_LABEL, Row, packed_prefixes

_REMAKE = "copy all of them again, or remake them with `megatron-npu preprocess`"
_INSPECTED_ROWS = 64


def has_packed_files(prefix: str, pairs: bool) -> bool:
    paths = (path_of(each) for each in packed_prefixes(prefix, pairs) for path_of in (get_bin_path, get_idx_path))
    return any(map(os.path.exists, paths))


class PackedFiles:
    """Each item is one row, or the two of a pair, without padding.

    `special_ids` are the tokens that may be padding, or None if any may. Ids must be below `vocabulary`.
    """

    def __init__(self, prefix: str, pairs: bool, vocabulary: int | None, special_ids: Container[int] | None) -> None:
        self.prefix, self._pairs, self._vocabulary, self._special_ids = prefix, pairs, vocabulary, special_ids
        prefixes = packed_prefixes(prefix, pairs)
        if missing := [each for each in prefixes if not IndexedDataset.exists(each)]:
            raise DataError(f"{missing[0]}.bin or .idx is missing, though other files of {prefix} exist; {_REMAKE}")
        self._files = files = list(map(IndexedDataset, prefixes))
        for first, second in (files[:2], files[2:]) if pairs else (files[:2], files[1:]):
            if not np.array_equal(first.sequence_lengths, second.sequence_lengths) or len(first) != len(files[0]):
                raise DataError(f"the records in the files of {prefix} differ in number or length; {_REMAKE}")
        if len(empty := np.flatnonzero(np.minimum(files[0].sequence_lengths, files[-1].sequence_lengths) == 0)):
            raise DataError(f"record {empty[0]} in the files of {prefix} has no tokens; {_REMAKE}")

    def __len__(self) -> int:
        return len(self._files[0])

    def __getitem__(self, number: int) -> list[Row]:
        columns = [file[number] for file in self._files]
        if self._pairs:
            rows = [Row(ids, labels, np.ones_like(ids)) for ids, labels in (columns[:2], columns[2:])]
        else:
            rows = [self._unpadded(Row(columns[0], columns[2], columns[1]))]
        for row in rows:
            ids = np.append(row.ids, row.labels[row.labels != NO_LABEL])
            if len(outside := ids[(ids < 0) | (ids >= (self._vocabulary or np.inf))]):
                raise DataError(
                    f"record {number} of {self.prefix} has the token id {outside[0]}, outside the model's vocabulary "
                    f"of {self._vocabulary}; preprocess the data with the model's own tokenizer"
                )
        return rows

    def _unpadded(self, row: Row) -> Row:
        if not row.segments.all():
            return row.keeping(np.flatnonzero(row.segments) if row.segments.any() else slice(1))
        # Under plain --pack the mask does not show the padding. It is a run of one token, without labels, at the end.
        real = np.flatnonzero((row.ids != row.ids[-1]) | (row.labels != NO_LABEL))
        length = real[-1] + 1 if len(real) else 1
        is_text = length == len(row.ids) - 1 and self._special_ids is not None and row.ids[-1] not in self._special_ids
        return row if is_text or not self._has_one_length else row.keeping(slice(length))

    @functools.cached_property
    def _has_one_length(self) -> bool:
        return bool(np.ptp(self._files[0].sequence_lengths) == 0)

    def count_longer(self, length: int) -> int:
        stored = np.maximum(self._files[0].sequence_lengths, self._files[-1].sequence_lengths)
        if self._pairs or not self._has_one_length:
            return int((stored > length).sum())
        return sum(len(self[number][0].ids) > length for number in map(int, np.flatnonzero(stored > length)))

    @functools.cached_property
    def is_numbered(self) -> bool:
        """Whether the mask numbers the records of a row, as --neat-pack writes it. Such a row always has padding."""
        masks = [] if self._pairs else self._files[1][:_INSPECTED_ROWS]
        return self._has_one_length and any((mask != 1).any() for mask in masks)

    @functools.cached_property
    def is_plainly_packed(self) -> bool:
        """Whether the rows are padded to one length, and nothing says where their records end."""
        if self._pairs or self.is_numbered or not self._has_one_length:
            return False
        rows = [self[number][0] for number in range(min(len(self), _INSPECTED_ROWS))]
        has_answers = any(np.diff(row.labels != NO_LABEL, append=False).sum() > 2 for row in rows)
        return has_answers and all(len(row.ids) < self._files[0].sequence_lengths[0] for row in rows)
