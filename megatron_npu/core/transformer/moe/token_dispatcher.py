"""Dispatchers take tokens to their experts, and the results back. They differ in traffic, never in result."""

import abc
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import collectives
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permutation, chosen_pairs, most_copies, permute, unpermute
from megatron_npu.core.tensor_parallel.mappings import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron_npu.core.transformer.moe.exchange import ExchangePlan
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.core.transformer.moe.round_trip import RoundTrip, ZeroMemory
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class MoETokenDispatcher(abc.ABC):
    def __init__(self, num_local_experts: int, local_expert_indices: Sequence[int], config: TransformerConfig) -> None:
        self.config, self.placement = config, ExpertPlacement.of(config)
        self.num_local_experts, self.local_expert_indices = num_local_experts, list(local_expert_indices)
        self.name = "the MoE layer"
        own = list(self.placement.local_experts(config.num_moe_experts or 0))
        if (num_local_experts, self.local_expert_indices) != (len(own), own):
            raise ConfigError(f"this rank holds experts {own}, not {self.local_expert_indices}; pass those")

    @abc.abstractmethod
    def token_permutation(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of this rank's experts sorted by expert, their count per expert, and their probs."""

    @abc.abstractmethod
    def _combine(self, output: Tensor) -> Tensor: ...

    def token_unpermutation(self, hidden_states: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
        """Sum the experts' rows into the shape that `token_permutation` was given."""
        if bias is not None:
            raise ConfigError("experts cannot return a bias; add it to their output")
        return self._combine(hidden_states), None


class MoEAllGatherTokenDispatcher(MoETokenDispatcher):
    """Every rank gets all tokens, and picks out those of its experts."""

    def token_permutation(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        group, own = self.placement.everyone, slice(self.local_expert_indices[0], self.local_expert_indices[-1] + 1)
        tokens, what = hidden_states.flatten(0, -2), f"the routing of {self.name}"
        # The one wait for the device: rows per expert, the most rows of one token, and the most tokens of one rank.
        message = F.pad(torch.cat([routing_map.sum(0), most_copies(routing_map)]), (0, 1), value=len(tokens))
        counts = collectives.all_gather(message[None], group, what).wait()
        *own_counts, copies, most = torch.cat([counts[:, own].sum(0), counts[:, -2:].amax(0)]).tolist()
        if len(tokens) < most:  # an all-gather takes equal parts; the filling is routed nowhere
            tokens, probs, routing_map = (F.pad(x, (0, 0, 0, most - len(x))) for x in (tokens, probs, routing_map))
        tokens = gather_from_sequence_parallel_region(tokens, group=group)
        probs = gather_from_sequence_parallel_region(probs, group=group)[:, own]
        routing_map = collectives.all_gather(routing_map, group, what).wait()[:, own]
        groups = RowGroups(own_counts, tokens.device)
        token_of_row, expert_of_row = chosen_pairs(routing_map, sum(groups.counts))
        self._shape, fused = hidden_states.shape, self.config.moe_permute_fusion
        self._permutation = Permutation.build(token_of_row, routing_map, npu_kernel=fused, most_copies=copies)
        row_probs = probs.reshape(-1).index_select(0, token_of_row * self.num_local_experts + expert_of_row)
        return permute(tokens, self._permutation), groups.as_tensor(), row_probs

    def _combine(self, output: Tensor) -> Tensor:
        partial = unpermute(output, self._permutation)
        own = reduce_scatter_to_sequence_parallel_region(partial, self.placement.everyone)
        return own[: self._shape[:-1].numel()].view(self._shape)


class MoEAlltoAllTokenDispatcher(MoETokenDispatcher):
    """Each row goes only to the ranks of its expert."""

    def depart(
        self,
        hidden_states: Tensor,
        probs: Tensor,
        routing_map: Tensor,
        groups: int | None = 1,
        zero_memory: ZeroMemory = "disable",
    ) -> RoundTrip:
        """Start the transfers and return at once. `groups` None picks a count from the message size."""
        tokens = hidden_states.flatten(0, -2)
        row_bytes, fused = tokens.shape[1] * tokens.element_size(), self.config.moe_permute_fusion
        plan = ExchangePlan(routing_map, self.placement, groups, row_bytes, self.name, npu_kernel=fused)
        return RoundTrip(plan, tokens, probs, zero_memory)

    def token_permutation(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._shape: torch.Size = hidden_states.shape
        self._trip = self.depart(hidden_states, probs, routing_map)
        return self._trip.arrive()

    def _combine(self, output: Tensor) -> Tensor:
        trip = self._trip
        del self._trip  # it holds the graph
        trip.leave(output)
        return trip.land().view(self._shape)


class MoEAlltoAllSEQTokenDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's older all-to-all, which first trades sequence for width over TP and later gathers the width again.

    That detour changes no sum, so the rows take the direct way. Its one effect on results, a capacity that the TP
    ranks share, is the router's.
    """


DISPATCHERS: dict[str, type[MoETokenDispatcher]] = {
    "allgather": MoEAllGatherTokenDispatcher,
    "alltoall": MoEAlltoAllTokenDispatcher,
    "alltoall_seq": MoEAlltoAllSEQTokenDispatcher,
}
