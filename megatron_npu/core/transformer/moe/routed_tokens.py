"""Which of a rank's tokens are routed, and the record of each. The host works that out once for all layers."""

import functools

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.ops.selection import Selection
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.transformer.transformer_config import TransformerConfig


class RoutedTokens:
    """A rank's hidden states [s, b, h] without their padding. What a layer does not ask for is never computed."""

    def __init__(self, packing: PackedSeqParams, hidden_states: Tensor, tensor: Group, context: Group) -> None:
        self._packing, self._tensor, self._context = packing, tensor, context
        self._place, (length, self._rows) = hidden_states.device, hidden_states.shape[:2]
        self._length, self._positions = length * tensor.size * context.size, length * self._rows
        self.lengths = [length for length in packing.real_lengths if length]  # of the micro-batch's records
        self.total, self.loss_count = sum(self.lengths), packing.loss_count
        self.are_rows = self.lengths == [self._length] * self._rows

    @classmethod
    def of(cls, packing: PackedSeqParams, hidden_states: Tensor, config: TransformerConfig) -> "RoutedTokens":
        tensor, context = config.group("tp") if config.sequence_parallel else collectives.ALONE, config.group("cp")
        key = cls, hidden_states.shape[:2], hidden_states.device, tensor.size, tensor.rank, context.size, context.rank
        if key not in packing.derived:
            packing.derived[key] = cls(packing, hidden_states, tensor, context)
        return packing.derived[key]

    @functools.cached_property
    def _records_by_rank(self) -> np.ndarray:
        """[TP ranks, positions]: each position's record, or -1."""
        whole = torch.from_numpy(self._packing.records(self._rows, self._length))
        return own_positions(whole, 1, self._context).numpy().T.reshape(self._tensor.size, -1)

    @functools.cached_property
    def counts(self) -> list[int]:
        """The tokens of each rank that shares the sequence under sequence parallelism."""
        if not self._packing.has_padding:
            return [self._positions] * self._tensor.size
        return (self._records_by_rank >= 0).sum(1).tolist()

    @property
    def padding(self) -> int:
        return self._positions - self.counts[self._tensor.rank]

    @functools.cached_property
    def _selection(self) -> Selection:
        return Selection(self._records_by_rank[self._tensor.rank] >= 0, self._place)

    @functools.cached_property
    def records(self) -> tuple[Tensor, Tensor]:
        """On the device, in int32: the record of each of this rank's tokens, and the length of every record."""
        own = self._records_by_rank[self._tensor.rank]
        both = torch.from_numpy(np.concatenate([self.lengths, own[own >= 0]]).astype(np.int32))
        both = device.to_device(both, self._place)
        return both[len(self.lengths) :], both[: len(self.lengths)]

    def take(self, hidden_states: Tensor) -> Tensor:
        """[tokens, 1, h], if this rank has any padding."""
        return self._selection.take(hidden_states.flatten(0, 1)).unsqueeze(1) if self.padding else hidden_states

    def put_back(self, output: Tensor) -> Tensor:
        """[tokens, h] -> [s * b, h], with zeros for the padding."""
        return self._selection.put_back(output) if self.padding else output
