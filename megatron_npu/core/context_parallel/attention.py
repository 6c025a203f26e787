"""The entry point of context parallelism: attention over a sequence that is split across ranks, by any `Method`."""

import dataclasses
import warnings

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.context_parallel.ring import Expansion, ring_attention
from megatron_npu.core.context_parallel.ulysses import ulysses_attention
from megatron_npu.core.ops.attention import Attention, with_heads
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.runtime.collectives import Group


def shared_attention(
    kernel: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    group: Group,
    method: Method,
    name: str = "attention",
    contiguous: bool = False,
    expansion: Expansion | None = None,
) -> Tensor:
    """The inputs and the result hold this rank's positions, [s / ranks, b, heads, d].

    The pattern describes whole sequences. `contiguous` is supported only by Ulysses. As with any weight, each rank gets
    a partial gradient of the sinks.
    """
    if group.size == 1:
        return kernel(query, key, value, **pattern.keywords())
    heads = query.shape[2]
    pattern.check(group.size * query.shape[:2].numel(), heads)
    if method.ring > 1 and (pattern.dropout or pattern.has_square_mask):
        warnings.warn(f"{method} takes no dropout and no square mask, so attention runs as Ulysses", stacklevel=2)
        method = Method(ulysses=group.size)
    if expansion is not None and method.ulysses > 1:  # Ulysses splits by heads, and a latent has none
        (key, value), expansion = expansion.expand(key, value, *expansion.weights), None
    if missing := -heads % method.ulysses:  # pad with zero heads, so that Ulysses can replace any ring
        query, key, value = (F.pad(with_heads(x, heads), (0, 0, 0, missing)) for x in (query, key, value))
    if pattern.sinks is not None:
        sinks = F.pad(pattern.sinks, (0, missing)).chunk(method.ulysses)[group.rank % method.ulysses]
        pattern = dataclasses.replace(pattern, sinks=sinks)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if method.ring == 1:
            return kernel(q, k, v, **pattern.keywords())
        return ring_attention(kernel.blocks, (q, k, v), pattern, group, method, name, expansion)

    context = ulysses_attention(attend, query, key, value, group, name, contiguous, method.ulysses)
    return context[:, :, :heads] if missing else context
