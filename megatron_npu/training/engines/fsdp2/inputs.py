"""Tells a transformers model where a batch's records and its padding are."""

from typing import Any

from torch import Tensor, nn

from megatron_npu.core import device
from megatron_npu.errors import ConfigError
from megatron_npu.training.data.batches import Batch, positions_in_records


class RecordInputs:
    """Builds the `position_ids` and the `attention_mask` of a batch.

    transformers detects packed records from the positions only if it gets no mask, but its router loss needs the mask
    to skip padding. For a packed batch, the model therefore gets the mask, and a hook removes it before the base model.
    """

    def __init__(self, model: Any, is_packed: bool, has_router_loss: bool) -> None:
        self._is_packed, self._has_router_loss, self._must_withhold = is_packed, has_router_loss, False
        if is_packed and has_router_loss and model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._withhold_mask, with_kwargs=True, prepend=True)

    def _withhold_mask(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if not self._must_withhold or kwargs.get("attention_mask") is None:
            return None
        self._must_withhold = False
        return args, {**kwargs, "attention_mask": None}

    def of(self, batch: Batch) -> dict[str, Tensor]:
        """The model's arguments beside `input_ids`, from a batch on the host. Call `check` after the pass."""
        segments, inputs = batch["segment_ids"], {}
        positions = positions_in_records(segments)
        if self._is_packed:
            inputs["position_ids"] = positions
        elif not positions[:, 1:].all():
            raise ConfigError("a sample's segment_ids name several records; set the task's is_packed to True")
        if self._has_router_loss and not segments.all():
            inputs["attention_mask"], self._must_withhold = (segments != 0).long(), self._is_packed
        return {name: device.to_device(part) for name, part in inputs.items()}

    def check(self) -> None:
        if self._must_withhold:
            raise ConfigError(
                "this model cannot both keep packed records apart and leave padding out of its router's loss; turn "
                "data.packing off, or set output_router_logits to false in config.json"
            )
