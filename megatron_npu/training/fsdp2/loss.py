"""The language-model loss of a transformers model, apart from whatever the model adds to it."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.fsdp2 import ParallelEngine
from megatron_npu.errors import ConfigError
from megatron_npu.training.fsdp2.data import NO_LOSS
from megatron_npu.training.fsdp2.model import class_name


class TokenLoss:
    """Stands as the model's `loss_function`, as not every model passes keyword arguments on to that."""

    def __init__(self, engine: ParallelEngine) -> None:
        model: Any = engine.model
        self._engine, self._name = engine, class_name(engine)
        self._cross_entropy, model.loss_function = model.loss_function, self._record
        self._options: dict[str, Any] = {}
        self._found: list[Tensor] = []

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self._name} cannot be trained here, as it {cause}; train it with the library's ParallelEngine and a "
            "loop of your own"
        )

    def _record(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        is_whole = self._engine.config.context_parallel_size == 1
        if is_whole and logits.shape[:-1].numel() != self._options["shift_labels"].numel():
            raise self._refusal("leaves some positions out of its loss")
        loss = self._cross_entropy(logits, labels, vocab_size, **options | self._options)
        self._found.append(loss.detach().clone())  # models add their router's loss in place
        return loss

    def forward(self, inputs: dict[str, Tensor], count: float) -> tuple[Tensor, Tensor, Tensor | None]:
        """The loss to train on, the sum of the tokens' losses over `count`, and the router's loss if there is one.

        The labels in `inputs` are already shifted.
        """
        targets = inputs["labels"]
        self._options, self._found = {"shift_labels": targets, "num_items_in_batch": count}, []
        output = self._engine(**inputs | {"labels": torch.full_like(targets, NO_LOSS)})
        if len(self._found) != 1:
            raise self._refusal("does not compute its loss with transformers' `loss_function`")
        return output.loss, self._found[0], getattr(output, "aux_loss", None)
