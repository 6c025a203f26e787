"""Dispatchers take tokens to their experts, and the results back. They differ in traffic, never in result."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.transformer.moe.all_gather import AllGatherHandle
from megatron_npu.core.transformer.moe.all_to_all import AllToAllHandle, ZeroMemory
from megatron_npu.core.transformer.moe.counts import CountExchange, PendingCounts
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.core.transformer.shortcut_options import rows_per_token
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class MoETokenDispatcher:
    """The MoE layer calls `exchange_counts` and `prepare` with a `Routing`.

    Megatron's `token_permutation` takes dense tensors instead, and converts them to a `Routing`.
    """

    gathers = False

    def __init__(self, num_local_experts: int, local_expert_indices: Sequence[int], config: TransformerConfig) -> None:
        self.config, self.placement = config, ExpertPlacement.of(config)
        self.num_local_experts, self.local_expert_indices = num_local_experts, list(local_expert_indices)
        self.name = "the MoE layer"
        own = list(self.placement.local_experts(config.num_moe_experts or 0))
        if (num_local_experts, self.local_expert_indices) != (len(own), own):
            raise ConfigError(f"this rank holds experts {own}, not {self.local_expert_indices}; pass those")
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
    ) -> AllToAllHandle | AllGatherHandle:
        """Queue all that does not need the counts on the host, and return the handle of the dispatch."""
        tokens, topk = hidden_states.flatten(0, -2), math.ceil(rows_per_token(self.config))
        if self.gathers and counts is not None:
            return AllGatherHandle(self.name, self.permuter, tokens, routing, counts)
        return AllToAllHandle(self.name, self.permuter, tokens, routing, counts, topk, groups, zero_memory)

    def _dispatch_dense(self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, *options: Any) -> Any:
        routing = Routing.from_dense(probs, routing_map)
        handle = self.prepare(hidden_states, routing, self.exchange_counts(routing), *options)
        handle.start_dispatch()
        return handle

    def token_permutation(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of this rank's experts sorted by expert, their count per expert, and their probs."""
        self._shape, self._handle = hidden_states.shape, self._dispatch_dense(hidden_states, probs, routing_map)
        rows, groups, row_probs = self._handle.finish_dispatch()
        return rows, groups.as_tensor(), row_probs

    def token_unpermutation(self, hidden_states: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
        """Sum the experts' rows into the shape that `token_permutation` was given."""
        if bias is not None:
            raise ConfigError("experts cannot return a bias; add it to their output")
        handle = self._handle
        del self._handle  # it holds the graph
        handle.start_combine(hidden_states)
        return handle.finish_combine().view(self._shape), None


class MoEAllGatherTokenDispatcher(MoETokenDispatcher):
    """Every rank gets all tokens, and picks out those of its experts."""

    gathers = True


class MoEAlltoAllTokenDispatcher(MoETokenDispatcher):
    """Each row goes only to the ranks of its expert."""

    def depart(
        self,
        hidden_states: Tensor,
        probs: Tensor,
        routing_map: Tensor,
        groups: int | None = 1,
        zero_memory: ZeroMemory = "disable",
    ) -> AllToAllHandle:
        """Start the dispatch and return its handle. `groups` None picks a count from the message size."""
        return self._dispatch_dense(hidden_states, probs, routing_map, groups, zero_memory)


class MoEAlltoAllSEQTokenDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's older all-to-all, which splits the rows' width over TP before the dispatch and gathers it after.

    That changes no sum, so the rows are sent as in `alltoall`. The one difference in results is that the TP ranks
    share a capacity, which the router implements.
    """


DISPATCHERS: dict[str, type[MoETokenDispatcher]] = {
    "allgather": MoEAllGatherTokenDispatcher,
    "alltoall": MoEAlltoAllTokenDispatcher,
    "alltoall_seq": MoEAlltoAllSEQTokenDispatcher,
}
