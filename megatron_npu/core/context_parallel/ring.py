"""Ring attention: a rank's queries attend to the keys and values of one rank after another.

A rank saves only its own keys and values for backward. Its `ring_rank` is its position in the ring; in the hybrid, the
ranks of one Ulysses group have the same one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.context_parallel.transport import AllGather, Ring
from megatron_npu.core.ops.attention import as_batch, as_one_sequence
from megatron_npu.core.ops.attention_blocks import BlockKernel, Merged
from megatron_npu.core.ops.attention_pattern import Block, Pattern, Runs
from megatron_npu.core.ops.blockwise_attention import BackwardPass, ForwardPass, in_one_dtype, zero_grads
from megatron_npu.core.ops.matmul import without_autocast
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Expansion:
    """Two compressed tensors are sent in place of keys and values, which `expand(*both, *weights)` then computes."""

    expand: Callable[..., tuple[Tensor, Tensor]]
    weights: tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class _Plan:
    kernel: BlockKernel
    pattern: Pattern
    group: Group
    method: Method
    name: str
    length: int  # of one ring rank's part of a sequence
    rows: int  # the number of sequences that are concatenated
    expand: Callable[..., tuple[Tensor, Tensor]] | None

    def transport(self) -> Ring | AllGather:
        return (AllGather if self.method.gathers else Ring)(self.group, self.method, self.name)

    def _runs(self, ring_rank: int) -> Runs:
        chunk, chunks = self.length // 2, 2 * self.method.ring
        indices = (row * chunks + index for row in range(self.rows) for index in (ring_rank, chunks - 1 - ring_rank))
        return tuple(range(index * chunk, (index + 1) * chunk) for index in indices)

    def blocks(self, ring_rank: int) -> tuple[Block, ...]:
        """The blocks of this rank's queries with the keys of `ring_rank`."""
        return self.pattern.blocks(self._runs(self.group.rank // self.method.ulysses), self._runs(ring_rank))

    def mask(self, ring_rank: int) -> Tensor | None:
        if (mask := self.pattern.mask) is None:
            return None
        return torch.cat([mask[..., run.start : run.stop] for run in self._runs(ring_rank)], -1)


class _Gradients:
    """The gradients of one backward pass. `totals` holds the gradients of an `Expansion`'s weights."""

    def __init__(self, plan: _Plan, running: BackwardPass, weights: Sequence[Tensor]) -> None:
        self.plan, self.running, self.weights = plan, running, weights
        self.totals = {weight: zero_grads([weight])[0] for weight in self.weights if weight.requires_grad}

    def add(
        self, blocks: Sequence[Block], ring_rank: int, parts: Sequence[Tensor], grads: list[Tensor]
    ) -> list[Tensor]:
        """Adds to `grads` what these blocks contribute to the gradients of the received tensors, `parts`."""
        if not blocks:
            return grads
        mask = self.plan.mask(ring_rank)
        if self.plan.expand is None:
            self.running.add(blocks, parts[0], parts[1], mask, grads)
            return grads
        parts = [part.detach().requires_grad_() for part in parts]
        with torch.enable_grad():
            key, value = self.plan.expand(*parts, *self.weights)
        self.running.add(blocks, key, value, mask, expanded := zero_grads((key, value)))
        found = torch.autograd.grad((key, value), [*parts, *self.totals], [x.to(key.dtype) for x in expanded])
        _add_([*grads, *self.totals.values()], found)
        return grads


def _add_(totals: Iterable[Tensor], parts: Iterable[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=True):
        total.add_(part.to(total.dtype))


class _RingAttention(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: _Plan, *weights: Tensor
    ) -> Tensor:
        running = None
        for ring_rank, parts in plan.transport().steps((key, value)):
            if blocks := plan.blocks(ring_rank):  # a rank's own keys come first, and always give some
                keys, values = plan.expand(*parts, *weights) if plan.expand else parts
                running = running or ForwardPass(plan.kernel, plan.pattern, query, values.shape[-1])
                running.add(blocks, keys, values, plan.mask(ring_rank))
        assert running is not None
        context, lse = running.results()
        ctx.plan = plan
        ctx.save_for_backward(query, key, value, sinks, context, lse, *weights)
        return context

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Half of the rank's own blocks overlap the first transfer, and the other half overlap the last one."""
        (query, key, value, sinks, context, lse, *weights), plan = ctx.saved_tensors, ctx.plan
        weights = [x.detach().requires_grad_(need) for x, need in zip(weights, ctx.needs_input_grad[5:], strict=True)]
        running = BackwardPass(plan.kernel, plan.pattern, query, Merged(context, lse, grad))
        gradients, transport, grads = _Gradients(plan, running, weights), plan.transport(), zero_grads((key, value))
        own = plan.blocks(transport.ring_rank)
        for step, (ring_rank, parts) in enumerate(transport.steps((key, value))):
            if step == 0:
                gradients.add(own[: len(own) // 2], ring_rank, parts, grads)
            else:
                transport.send_grads(step, gradients.add(plan.blocks(ring_rank), ring_rank, parts, zero_grads(parts)))
        gradients.add(own[len(own) // 2 :], transport.ring_rank, (key, value), grads)
        _add_(grads, transport.wait_for_grads())
        of_weights = (gradients.totals[x].to(x.dtype) if x.requires_grad else None for x in weights)
        return *(x.to(query.dtype) for x in (running.grad_query, *grads)), running.grad_sinks(sinks), None, *of_weights


def ring_attention(
    kernel: BlockKernel,
    inputs: Sequence[Tensor],
    pattern: Pattern,
    group: Group,
    method: Method,
    name: str,
    expansion: Expansion | None = None,
) -> Tensor:
    """`inputs` are this rank's queries, keys and values, [s / ring, b, heads, d]: a chunk from each end.

    The pattern describes whole sequences. It must have no dropout, and its mask, if any, must be a key padding mask.
    """
    length, batch = inputs[0].shape[:2]
    if length % 2 or len(inputs[1]) != length:
        raise ConfigError(
            f"ring attention cannot take {length} queries and {len(inputs[1])} keys on a rank; use no KV cache, and a "
            f"sequence length that is a multiple of {2 * group.size}"
        )
    if is_packed := pattern.documents is not None:
        inputs, pattern = [as_one_sequence(x).unsqueeze(1) for x in inputs], dataclasses.replace(pattern, mask=None)
    expand, weights = (expansion.expand, expansion.weights) if expansion else (None, ())
    plan = _Plan(kernel, pattern, group, method, name, length, batch if is_packed else 1, expand)
    context = _RingAttention.apply(*in_one_dtype(*inputs), pattern.sinks, plan, *in_one_dtype(inputs[0], *weights)[1:])
    return as_batch(context.squeeze(1), batch) if is_packed else context
