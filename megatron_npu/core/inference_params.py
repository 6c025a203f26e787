"""What the layers remember of the tokens so far, for generating text: keys and values, or a recurrent state."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from megatron_npu.errors import ConfigError


class BaseInferenceContext(ABC):
    @abstractmethod
    def is_static_batching(self) -> bool:
        """Whether all sequences of a batch advance together. The models here take no other kind."""

    def is_dynamic_batching(self) -> bool:
        return not self.is_static_batching()


class InferenceParams(BaseInferenceContext):
    """Pass it to the model as `inference_context`, and add the tokens' length to `sequence_len_offset` afterwards."""

    def __init__(self, max_batch_size: int, max_sequence_length: int) -> None:
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.sequence_len_offset = 0
        self.key_value_memory_dict: dict[int, list[Tensor]] = {}
        self._recurrent_states: dict[int, tuple[int, list[Tensor]]] = {}  # each with the count of tokens that it holds

    def is_static_batching(self) -> bool:
        return True

    def reset(self) -> None:
        self.sequence_len_offset = 0

    @torch.no_grad()
    def extend(self, layer_number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new [s, b, groups, d], and return all that it has so far."""
        start, end, batch = self.sequence_len_offset, self.sequence_len_offset + len(key), key.shape[1]
        if end > self.max_sequence_length or batch > self.max_batch_size:
            raise ConfigError(
                f"{batch} sequences of {end} tokens do not fit a cache for {self.max_batch_size} of "
                f"{self.max_sequence_length}; make a larger InferenceParams"
            )
        if layer_number not in self.key_value_memory_dict:
            size = (self.max_sequence_length, self.max_batch_size)
            self.key_value_memory_dict[layer_number] = [x.new_zeros(*size, *x.shape[2:]) for x in (key, value)]
        keys, values = self.key_value_memory_dict[layer_number]
        keys[start:end, :batch], values[start:end, :batch] = key, value
        return keys[:end, :batch], values[:end, :batch]

    def recurrent_state(self, layer_number: int, batch: int) -> list[Tensor]:
        """What a layer last gave to `keep_recurrent_state`. At the start of a text the list is empty."""
        if self.sequence_len_offset == 0:
            return []
        tokens, state = self._recurrent_states.get(layer_number, (0, []))
        if tokens != self.sequence_len_offset or batch > len(state[0]):
            raise ConfigError(
                f"the state of layer {layer_number} holds {tokens} tokens and cannot give {batch} sequences at a "
                f"sequence_len_offset of {self.sequence_len_offset}; go on where the last call ended, or reset()"
            )
        return [tensor[:batch] for tensor in state]

    def keep_recurrent_state(self, layer_number: int, new_tokens: int, state: list[Tensor]) -> None:
        """The first axis of each tensor counts the sequences."""
        self._recurrent_states[layer_number] = self.sequence_len_offset + new_tokens, state
