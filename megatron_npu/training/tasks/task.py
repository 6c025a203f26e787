"""What an engine asks of a task."""

import abc
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.training.data.batches import Batch as Batch
from megatron_npu.training.data.batches import Padding, Sample, pad_rows


class Task(abc.ABC):
    """A sample is a dict with `tokens`, `labels` (already shifted), `loss_mask`, `position_ids`, and keys of its own.

    Those four are unpadded and of one length. So is `segment_ids`, if there is one: it numbers, from 1, the records
    that must not see each other. `count` and `loss` see whole padded sequences, [rows, sequence], on every layout.
    """

    is_packed = False  # whether a sample may hold several records; without `segment_ids`, each starts at position 0
    rows_per_sample = 1  # the rows that `collate` makes of one sample

    @abc.abstractmethod
    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        """A map-style dataset or None for training, validation and test. A count of None asks for one epoch."""

    def collate(self, samples: Sequence[Sample], padding: Padding) -> Batch:
        """A micro-batch on the host, in which `segment_ids` is 0 on padding. It may run in a loader's process.

        A task whose samples are not rows turns them into rows, and passes those on to this method. It may add an
        `mtp_mask`, which limits the loss of multi-token prediction to some of the targets.
        """
        if self.is_packed:
            samples = [{"segment_ids": _counted_records(row["position_ids"]), **row} for row in samples]
        return pad_rows(samples, padding)

    def count(self, batch: Batch) -> Tensor:
        """What the summed loss is divided by. An engine may need it before any forward pass."""
        return batch["loss_mask"].count_nonzero()

    def loss(self, batch: Batch, log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The summed loss, from the labels' log-probabilities, and figures to log: numbers, or (total, count) pairs.

        Only the log-probabilities of tokens with a `loss_mask` can be relied on.
        """
        # Unlike a product with the mask, this ignores whatever the model computes for padding.
        targets = (batch["loss_mask"] == 0).flatten().long() * -100
        return F.nll_loss(log_probs.reshape(-1, 1), targets, reduction="sum"), {}


def _counted_records(position_ids: Tensor) -> Tensor:
    is_first = position_ids == 0
    is_first[:1] = True
    return is_first.cumsum(0)
