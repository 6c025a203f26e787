"""A task's loss on a transformers model, apart from whatever the model adds to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.fsdp2 import ParallelEngine
from megatron_npu.errors import ConfigError
from megatron_npu.training.engines.fsdp2.model import class_name
from megatron_npu.training.tasks.task import Batch, Task


class TaskLoss:
    """Takes the place of the model's `loss_function`, so that the model still adds its router's loss to the result."""

    def __init__(self, parallel: ParallelEngine, task: Task) -> None:
        self._parallel, self._task, self._name = parallel, task, class_name(parallel)

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self._name} cannot be trained here, as it {cause}; train it with the library's ParallelEngine and a "
            "loop of your own"
        )

    def _loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        def score(own: Tensor) -> Tensor:
            if logits.shape[:-1].numel() != own.numel():
                raise self._refusal("leaves some positions out of its loss")
            losses = F.cross_entropy(logits.float().reshape(-1, vocab_size), own.flatten(), reduction="none")
            return -losses.view_as(own)

        ulysses, targets = self._parallel.ulysses, self._batch["labels"]
        total, figures = self._task.loss(self._batch, ulysses.at_labels(score, targets) if ulysses else score(targets))
        self._found.append((total.detach(), figures))
        return total / self._divisor

    def forward(self, batch: Batch, inputs: dict[str, Tensor], divisor: float) -> tuple[Any, Tensor, dict[str, Any]]:
        """Returns the output, the task's summed loss, and its figures. The output's loss includes sum / `divisor`."""
        self._batch, self._divisor, self._found = batch, divisor, list[tuple[Tensor, dict[str, Any]]]()
        model: Any = self._parallel.model
        model.loss_function = self._loss  # each time, since another task may have used the model
        output = self._parallel(**inputs, labels=torch.full_like(batch["labels"], -100))
        if len(self._found) != 1:
            raise self._refusal("does not compute its loss with transformers' `loss_function`")
        return output, *self._found[0]
