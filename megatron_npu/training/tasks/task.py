"""What an engine asks of a task."""

import abc
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Tensor]


class Task(abc.ABC):
    """A sample is a dict with `tokens`, `labels` (already shifted), `loss_mask`, `position_ids`, and keys of its own.

    The methods see whole sequences, [batch, sequence], on every layout.
    """

    is_packed = False  # whether a sample holds several records, which `position_ids` keep apart

    @abc.abstractmethod
    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        """A map-style dataset or None for training, validation and test. A count of None asks for one epoch."""

    def count(self, batch: Batch) -> Tensor:
        """What the summed loss is divided by. An engine may need it before any forward pass."""
        return batch["loss_mask"].count_nonzero()

    def loss(self, batch: Batch, log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The summed loss, from the labels' log-probabilities, and figures to log: numbers, or (total, count) pairs."""
        # Unlike a product with the mask, this ignores whatever the model computes for padding.
        targets = (batch["loss_mask"] == 0).flatten().long() * -100
        return F.nll_loss(log_probs.reshape(-1, 1), targets, reduction="sum"), {}
