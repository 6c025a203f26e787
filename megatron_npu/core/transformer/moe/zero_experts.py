"""Zero experts return their input, so a rank applies them to its own tokens and never sends a row for them.

The router numbers them after the real experts. Their weights in a token add up to one factor, [tokens, 1].
"""

import dataclasses
from typing import Any

from torch import Tensor

from megatron_npu.core.ops.permute import Routing


def counts_of_real(routing: Routing, real: int) -> Routing:
    """Enough of `split_routing` for the exchange of counts, which starts before the weights are final."""
    return routing if len(routing.counts) == real else dataclasses.replace(routing, counts=routing.counts[:real])


def split_routing(routing: Routing, real: int) -> tuple[Routing, Tensor | None]:
    """The routing among the `real` experts, in which a zero expert's slot is empty, and each token's factor."""
    if len(routing.counts) == real:
        return routing, None
    is_real, is_zero = routing.experts < real, routing.experts >= real
    if routing.has_empty_slots:
        is_zero &= routing.experts < len(routing.counts)
    own = dataclasses.replace(
        routing,
        experts=routing.experts.clamp(max=real),
        weights=routing.weights * is_real,
        counts=routing.counts[:real],
        has_empty_slots=True,
        # With a bound on each expert's rows, a rank that has all the experts need not wait for their counts.
        capacity=routing.capacity if routing.has_empty_slots else len(routing.experts),
        is_mostly_full=not routing.has_empty_slots,
    )
    return own, (routing.weights * is_zero).sum(1, keepdim=True)


def split_dense_routing(probs: Tensor, routing_map: Tensor, real: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """`split_routing` for Megatron's two dense tensors of [tokens, experts]."""
    if routing_map.shape[1] == real:
        return probs, routing_map, None
    factor = (probs[:, real:] * routing_map[:, real:]).sum(1, keepdim=True)
    return probs[:, :real].contiguous(), routing_map[:, :real].contiguous(), factor


def combine_with_zero_experts(handle: Any, tokens: Tensor, factor: Tensor | None) -> Tensor:
    """Finish a handle's combine, and add the zero experts' output, which is computed while the rows travel."""
    if factor is None:
        return handle.finish_combine()
    passed = zero_output(tokens, factor)
    return handle.finish_combine() + passed


def zero_output(tokens: Tensor, factor: Tensor) -> Tensor:
    """[..., h] -> [tokens, h]"""
    return tokens.flatten(0, -2) * factor.to(tokens.dtype)
