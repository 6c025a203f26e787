"""A row of one or more records, as `_packed_` files hold it, and the sample that training makes of it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_npu.training.data.chats.chat import Example

NO_LABEL = -100
RECORD_KEYS = ("input_ids", "attention_mask", "labels")
PAIR_KEYS = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")

Sample = dict[str, Tensor]


def packed_prefixes(prefix: str, pairs: bool) -> list[str]:
    return [f"{prefix}_packed_{key}_document" for key in (PAIR_KEYS if pairs else RECORD_KEYS)]


@dataclasses.dataclass(frozen=True)
class Row:
    ids: np.ndarray
    labels: np.ndarray  # not shifted
    segments: np.ndarray  # equal for tokens that may see each other

    @classmethod
    def of(cls, examples: Sequence[Example], is_isolated: bool = True) -> "Row":
        ids = np.concatenate([each.ids for each in examples])
        labels = np.where(np.concatenate([each.is_target for each in examples]), ids, NO_LABEL)
        numbers = 1 + np.arange(len(examples)) * is_isolated
        return cls(ids, labels, np.repeat(numbers, [len(each.ids) for each in examples]))

    def keeping(self, places: np.ndarray | slice) -> "Row":
        return Row(self.ids[places], self.labels[places], self.segments[places])

    def sample(self, restarts_positions: bool = True) -> Sample:
        """Where no loss is taken, the label is the next token, or 0 at the end of a segment."""
        places, is_first = np.arange(len(self.ids)), np.diff(self.segments, prepend=-1) != 0
        is_last, labels = np.roll(is_first, -1), np.roll(self.labels, -1)
        takes_loss = (labels != NO_LABEL) & ~is_last
        columns = {
            "tokens": self.ids,
            "labels": np.where(takes_loss, labels, np.roll(self.ids, -1) * ~is_last),
            "loss_mask": takes_loss,
            "position_ids": places - np.maximum.accumulate(places * is_first) * restarts_positions,
            "segment_ids": is_first.cumsum(),
        }
        return {name: torch.from_numpy(column.astype(np.int64)) for name, column in columns.items()}
