"""Turns a task's samples of uneven length into one padded batch, for both engines."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from megatron_npu.errors import DataError, named

Batch = dict[str, Tensor]
Sample = dict[str, Any]
_PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids", "segment_ids")


@dataclasses.dataclass(frozen=True)
class Padding:
    """Rows are padded to the longest of their batch, rounded up to a `multiple`, but to no more than `most`."""

    multiple: int = 1
    most: int | None = None

    def length_for(self, longest: int) -> int:
        if self.most is not None and longest > self.most:
            raise DataError(f"a sample has {longest} tokens; cut it to {self.most}, or raise {named('--seq-length')}")
        rounded = -(-max(longest, 1) // self.multiple) * self.multiple
        return min(rounded, self.most or rounded)


def _with_segments(row: Sample) -> Sample:
    row = {"segment_ids": torch.ones_like(row["tokens"]), **row}
    shapes = {name: list(row[name].shape) for name in _PER_TOKEN}
    if any(shape != [len(row["tokens"])] for shape in shapes.values()):
        raise DataError(f"a sample has the shapes {shapes}; give each of these one number for each token")
    return row


def _column(values: list[Any], lengths: list[int], length: int) -> Any:
    if not (isinstance(values[0], Tensor) and values[0].ndim):
        return default_collate(values)
    padded = pad_sequence(values, batch_first=True)
    is_per_token = [len(value) for value in values] == lengths
    return F.pad(padded, (0, 0) * (padded.ndim - 2) + (0, length - padded.shape[1])) if is_per_token else padded


def pad_rows(rows: Sequence[Sample], padding: Padding) -> Batch:
    """Pads with zeros on the right, where causal attention hides them. `segment_ids` is 0 only on padding."""
    rows = [_with_segments(row) for row in rows]
    lengths = [len(row["tokens"]) for row in rows]
    length = padding.length_for(max(lengths))
    batch = {name: _column([row[name] for row in rows], lengths, length) for name in rows[0]}
    is_real = batch["segment_ids"] != 0
    if (is_real[:, 1:] & ~is_real[:, :-1]).any():
        raise DataError("a sample has a segment_id of 0, which means padding, before a record; count records from 1")
    batch["loss_mask"] = batch["loss_mask"] * is_real
    return batch


def positions_in_records(segment_ids: Tensor) -> Tensor:
    """Each token's position in its record, [b, s]. Padding goes on counting from the last record."""
    is_first = F.pad(segment_ids.diff() != 0, (1, 0)) & (segment_ids != 0)
    positions = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    return positions - (positions * is_first).cummax(1).values
