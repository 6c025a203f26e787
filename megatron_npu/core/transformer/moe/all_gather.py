"""Dispatch and combine when every rank gathers all tokens. The handle has an `AllToAllHandle`'s methods."""

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permuter, Routing, permute, unpermute, with_gradient_to
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel.mappings import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron_npu.core.transformer.moe.counts import PendingCounts


class AllGatherHandle:
    def __init__(self, name: str, permuter: Permuter, tokens: Tensor, routing: Routing, counts: PendingCounts) -> None:
        counts.fetch()
        self._name, self._permuter, self._tokens, self._routing, self._counts = name, permuter, tokens, routing, counts

    def start_dispatch(self) -> None:
        counts, placement, routing, tokens = self._counts.wait(), self._counts.placement, self._routing, self._tokens
        group, experts, weights, local = placement.everyone, routing.experts, routing.weights, counts.sent.shape[1]
        # An all-gather takes equal parts; the padding is routed to no expert.
        if any(padding := (0, counts.most_slots - experts.shape[1], 0, counts.most_tokens - len(tokens))):
            experts, weights = F.pad(experts, padding, value=len(routing.counts)), F.pad(weights, padding)
            tokens = F.pad(tokens, (0, 0, *padding[2:]))
        tokens, weights = (gather_from_sequence_parallel_region(x, group=group) for x in (tokens, weights))
        experts = collectives.all_gather(experts, group, f"the routing of {self._name}").wait()
        experts = experts - placement.owners.rank * local
        experts.masked_fill_((experts < 0) | (experts >= local), local)

        self._groups = RowGroups(counts.arriving.sum((0, 1)).tolist(), tokens.device)
        is_padded = len(set(self._groups.counts)) == 1  # equal counts may include padding, which has no slots
        own_counts = self._permuter.count(experts, local + 1)[0, :local]
        has_empty_slots = routing.has_empty_slots or sum(self._groups.counts) != experts.numel()
        own = Routing(experts, weights, own_counts, has_empty_slots, max(self._groups.counts), is_padded)
        order, probs = self._permuter.sort(own)
        self._order = order.cut_to(sum(self._groups.counts))
        self._rows = permute(tokens, self._permuter, self._order)
        self._probs = with_gradient_to(weights, probs[: self._order.rows], self._order)

    def finish_dispatch(self) -> tuple[Tensor, RowGroups, Tensor]:
        return self._rows, self._groups, self._probs

    def start_combine(self, output: Tensor) -> None:
        self._partial = unpermute(output, self._permuter, self._order)

    def finish_combine(self) -> Tensor:
        own = reduce_scatter_to_sequence_parallel_region(self._partial, self._counts.placement.everyone)
        return own[: len(self._tokens)]
