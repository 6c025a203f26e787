"""Attention as a sum over blocks, which are merged by their log-sum-exps. The keys may arrive in any order."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import device
from megatron_npu.core.ops.attention_blocks import PLAIN_BLOCKS, BlockKernel, Merged, Problem
from megatron_npu.core.ops.attention_pattern import Band, Block, Pattern, Runs
from megatron_npu.core.ops.matmul import without_autocast
from megatron_npu.core.ops.numerics import sum_dtype


def in_one_dtype(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Casts the inputs to autocast's dtype, as torch's own attention does."""
    kind = inputs[0].device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return tuple(x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in inputs)
    return inputs


class ForwardPass:
    """The running context and log-sum-exp of some queries."""

    def __init__(self, kernel: BlockKernel, pattern: Pattern, query: Tensor, value_width: int) -> None:
        self.kernel, self.pattern, self.query = kernel, pattern, query
        self.context = query.new_zeros(*query.shape[:3], value_width, dtype=sum_dtype(query))
        # Finite, so that merging a query that has seen no key gives no NaN.
        self.least = torch.finfo(self.context.dtype).min
        self.lse = self.context.new_full(query.shape[:3], self.least)
        if pattern.sinks is not None:  # a first block, whose values are 0
            self.lse.copy_(pattern.sinks.to(self.lse.dtype).clamp(min=self.least).expand_as(self.lse))

    def add(self, blocks: Iterable[Block], key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        whole = Problem(self.query, key, value, self.pattern, Band(), mask)
        merger = self.kernel if mask is None else PLAIN_BLOCKS  # a fused merge is not documented for -inf
        for block in blocks:
            results = self.kernel.forward(whole.part(block.queries, block.keys, block.band))
            merger.merge_(self.context[block.queries], self.lse[block.queries], *results)

    def results(self) -> tuple[Tensor, Tensor]:
        return self.context.to(self.query.dtype), self.lse.masked_fill_(self.lse == self.least, -torch.inf)


class BackwardPass:
    """The running gradient of some queries."""

    def __init__(self, kernel: BlockKernel, pattern: Pattern, query: Tensor, merged: Merged) -> None:
        # No fused kernel takes a gradient of the log-sum-exp.
        self.kernel, self.pattern, self.query = kernel if merged.grad_lse is None else PLAIN_BLOCKS, pattern, query
        self.merged = merged._replace(lse=merged.lse.masked_fill(merged.lse == -torch.inf, 0))
        self.grad_query = torch.zeros_like(query, dtype=sum_dtype(query))

    def add(
        self, blocks: Iterable[Block], key: Tensor, value: Tensor, mask: Tensor | None, totals: list[Tensor]
    ) -> None:
        """The gradients of the keys and values are added to `totals`."""
        whole = Problem(self.query, key, value, self.pattern, Band(), mask)
        for block in blocks:
            problem = whole.part(block.queries, block.keys, block.band)
            places = self.grad_query[block.queries], *(total[block.keys] for total in totals)
            for place, grad in zip(places, self.kernel.backward(problem, self.merged.of(block.queries)), strict=True):
                place.add_(grad.to(place.dtype))

    def grad_sinks(self, sinks: Tensor | None) -> Tensor | None:
        if sinks is None:
            return None
        weights = (sinks.to(self.merged.lse.dtype) - self.merged.lse).exp_()
        return -(weights * self.merged.mean_grad()).sum((0, 1)).to(sinks.dtype)


def zero_grads(inputs: Iterable[Tensor]) -> list[Tensor]:
    return [x.new_zeros(x.shape, dtype=sum_dtype(x)) for x in inputs]


class _InBlocks(torch.autograd.Function):
    """Saves its inputs and its results for backward, but no scores."""

    @staticmethod
    @without_autocast
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: BlockKernel,
        pattern: Pattern,
        runs: Runs | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.kernel, ctx.pattern = kernel, pattern
        ctx.blocks = pattern.blocks(runs or (range(len(key) - len(query), len(key)),), runs or (range(len(key)),))
        ctx.random_state = device.default_generator(query.device.type).get_state() if pattern.dropout else None
        running = ForwardPass(kernel, pattern, query, value.shape[-1])
        running.add(ctx.blocks, key, value, pattern.mask)
        context, lse = running.results()
        ctx.save_for_backward(query, key, value, sinks, context, lse)
        ctx.set_materialize_grads(False)
        return context, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, context, lse = ctx.saved_tensors
        merged = Merged(context, lse, torch.zeros_like(context) if grad is None else grad, grad_lse)
        return *_InBlocks.gradients(ctx, query, key, value, sinks, merged), None, None, None

    @staticmethod
    @without_autocast
    def gradients(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, merged: Merged) -> Any:
        running, totals = BackwardPass(ctx.kernel, ctx.pattern, query, merged), zero_grads((key, value))
        kind, state = query.device.type, ctx.random_state
        with contextlib.nullcontext() if state is None else device.generator_at(state, kind):
            running.add(ctx.blocks, key, value, ctx.pattern.mask, totals)
        return *(x.to(query.dtype) for x in (running.grad_query, *totals)), running.grad_sinks(sinks)


def attend_in_blocks(
    kernel: BlockKernel, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, runs: Runs | None = None
) -> tuple[Tensor, Tensor]:
    """The context and the log-sum-exp. With documents, the batch must be one sequence.

    `runs` gives the positions of both the queries and the keys, if they are not one range from 0.
    """
    return _InBlocks.apply(*in_one_dtype(query, key, value), pattern.sinks, kernel, pattern, runs)
