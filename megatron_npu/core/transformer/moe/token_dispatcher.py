"""Dispatchers take tokens to their experts, and the results back. They differ in traffic, never in result."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.transformer.moe.all_gather import AllGatherTrip
from megatron_npu.core.transformer.moe.counts import CountExchange, PendingCounts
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


class IndexDispatcher(MoETokenDispatcher):
    """Works on a `Routing`. The MoE layer calls `exchange_counts` and `prepare`; Megatron's methods convert."""

    gathers = False

    def __init__(self, num_local_experts: int, local_expert_indices: Sequence[int], config: TransformerConfig) -> None:
        super().__init__(num_local_experts, local_expert_indices, config)
        self.permuter = config.kernels().permutation
        self._counts = CountExchange(self.placement, config.variable_seq_lengths, needs_equal_slots=self.gathers)

    def exchange_counts(self, routing: Routing) -> PendingCounts | None:
        return self._counts.start(routing, self.name)

    def prepare(
        self,
        hidden_states: Tensor,
        routing: Routing,
        counts: PendingCounts | None,
        groups: int | None = 1,
        zero_memory: ZeroMemory = "disable",
    ) -> RoundTrip | AllGatherTrip:
        """All that can be queued before the host knows the counts."""
        tokens, topk = hidden_states.flatten(0, -2), self.config.moe_router_topk
        if self.gathers and counts is not None:
            return AllGatherTrip(self.name, self.permuter, tokens, routing, counts)
        return RoundTrip(self.name, self.permuter, tokens, routing, counts, topk, groups, zero_memory)

    def _send_dense(self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, *options: Any) -> Any:
        routing = Routing.from_dense(probs, routing_map)
        trip = self.prepare(hidden_states, routing, self.exchange_counts(routing), *options)
        trip.send()
        return trip

    def token_permutation(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._shape, self._trip = hidden_states.shape, self._send_dense(hidden_states, probs, routing_map)
        rows, groups, row_probs = self._trip.receive()
        return rows, groups.as_tensor(), row_probs

    def _combine(self, output: Tensor) -> Tensor:
        trip = self._trip
        del self._trip  # it holds the graph
        trip.leave(output)
        return trip.land().view(self._shape)


class MoEAllGatherTokenDispatcher(IndexDispatcher):
    """Every rank gets all tokens, and picks out those of its experts."""

    gathers = True


class MoEAlltoAllTokenDispatcher(IndexDispatcher):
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
        return self._send_dense(hidden_states, probs, routing_map, groups, zero_memory)


class MoEAlltoAllSEQTokenDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's older all-to-all, which first trades sequence for width over TP and later gathers the width again.

    That detour changes no sum, so the rows take the direct way. Its one effect on results, a capacity that the TP
    ranks share, is the router's.
    """


DISPATCHERS: dict[str, type[IndexDispatcher]] = {
    "allgather": MoEAllGatherTokenDispatcher,
    "alltoall": MoEAlltoAllTokenDispatcher,
    "alltoall_seq": MoEAlltoAllSEQTokenDispatcher,
}
