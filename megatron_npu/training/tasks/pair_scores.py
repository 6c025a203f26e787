"""The reference's log-probabilities of pairs. They are keyed by a hash of the tokens, so order does not matter."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_npu.errors import DataError
from megatron_npu.training.data.batches import Sample

SIDES = ("chosen", "rejected")
_ENTRY = np.dtype([("key", "<u8"), ("log_probs", "<f4", 2)])


def key_of(pair: Sample) -> int:
    """Checkpoints store it, so it must never change."""
    digest = hashlib.sha256()
    for row in (pair[side] for side in SIDES):
        targets = row["labels"].masked_fill(row["loss_mask"] == 0, -1)
        digest.update(np.concatenate([[len(targets)], row["tokens"], targets]).astype("<i4").tobytes())
    return int.from_bytes(digest.digest()[:8], "little")


class PairScores:
    def __init__(self, stored: bytes = b"") -> None:
        entries = np.frombuffer(stored, _ENTRY)
        self.keys, self.log_probs = entries["key"].copy(), entries["log_probs"].copy()  # in the order of the keys

    def __len__(self) -> int:
        return len(self.keys)

    def as_stored(self) -> bytes:
        entries = np.empty(len(self), _ENTRY)
        entries["key"], entries["log_probs"] = self.keys, self.log_probs
        return entries.tobytes()

    def add(self, keys: np.ndarray, log_probs: np.ndarray) -> None:
        """A pair that is here already keeps its values."""
        self.keys, firsts = np.unique(np.concatenate([self.keys, keys]), return_index=True)
        self.log_probs = np.concatenate([self.log_probs, log_probs])[firsts]

    def of(self, pairs: Sequence[Sample]) -> Tensor:
        """[pairs, 2], with zeros for a pair that has no target."""
        found = np.zeros((len(pairs), 2), np.float32)
        for number, pair in enumerate(pairs):
            if any(pair[side]["loss_mask"].any() for side in SIDES):
                place = self.keys.searchsorted(key := np.uint64(key_of(pair)))
                if place == len(self) or self.keys[place] != key:
                    raise DataError(
                        "DPO has read a pair that its reference did not score at start-up. Leave the data's files "
                        "unchanged while a run reads them, and start it again"
                    )
                found[number] = self.log_probs[place]
        return torch.from_numpy(found)
