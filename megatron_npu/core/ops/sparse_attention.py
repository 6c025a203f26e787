"""The three ops of sparse attention: choosing keys, attending to the chosen keys, and the indexer's loss.

Tokens lie along the first axis, in `Segments`. All heads share one key, whose first channels are also the value. The
queries are processed a strip at a time, so no tensor is sequence x sequence.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import without_autocast
from megatron_npu.core.ops.numerics import at_least_fp32

NO_KEY = -1  # pads the choice of a query that sees fewer keys than it may choose
# The most queries in a strip, and the most elements in one of its tensors. An accelerator needs fewer launches.
_CPU_STRIP, _ACCELERATOR_STRIP = (64, 2**23), (512, 2**27)


@dataclasses.dataclass(frozen=True)
class Segments:
    """The number of queries and of keys in each segment. A segment's last query is aligned with its last key.

    A choice is int32 [queries, count], and holds key indices relative to the start of the segment.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    place: torch.device

    def _on_device(self, values: np.ndarray) -> Tensor:
        return device.to_device(torch.from_numpy(values.astype(np.int32)), self.place)

    @functools.cached_property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The running totals of the queries and of the keys."""
        return self._on_device(np.cumsum(self.queries)), self._on_device(np.cumsum(self.keys))

    @functools.cached_property
    def first_keys(self) -> Tensor:
        """[queries, 1]: where the keys of each query's segment begin."""
        return self._on_device(np.repeat(np.cumsum(self.keys) - self.keys, self.queries)[:, None])

    def __iter__(self) -> Iterator[tuple[range, range]]:
        runs = (itertools.pairwise(itertools.accumulate(each, initial=0)) for each in (self.queries, self.keys))
        return ((range(*queries), range(*keys)) for queries, keys in zip(*runs, strict=True))


class Index(NamedTuple):
    """Query t gives key s the score sum over heads j of weights[t, j] relu(query[t, j] . key[s])."""

    query: Tensor  # [queries, heads, d]
    key: Tensor  # [keys, d]
    weights: Tensor  # [queries, heads]


@dataclasses.dataclass(frozen=True)
class Attending:
    """The inputs of sparse attention."""

    query: Tensor  # [queries, heads, d]
    key: Tensor  # [keys, d]
    choice: Tensor
    segments: Segments
    value_width: int
    scale: float


def _strip_rows(elements_per_query: int, is_cpu: bool) -> int:
    rows, elements = _CPU_STRIP if is_cpu else _ACCELERATOR_STRIP
    return max(min(rows, elements // max(elements_per_query, 1)), 1)


def strip_elements(queries: int, elements_per_query: int) -> int:
    """The size of a strip's largest tensor on an accelerator."""
    return min(queries, _strip_rows(elements_per_query, is_cpu=False)) * elements_per_query


def _strips(queries: range, elements_per_query: int, like: Tensor) -> Iterator[slice]:
    step = _strip_rows(elements_per_query, like.is_cpu)
    return (slice(first, min(first + step, queries.stop)) for first in queries[::step])


def _best(scores: Tensor, count: int) -> Tensor:
    """The top keys of the last queries of a segment. Ties go to the earlier key, which topk does not guarantee."""
    queries, keys = scores.shape
    positions = torch.arange(keys, dtype=torch.float32, device=scores.device)
    is_future = positions > positions[keys - queries :, None]
    scores, count = scores.masked_fill(is_future, -torch.inf), min(count, keys)
    least = scores.topk(count).values[:, -1:]
    merit = ((scores > least).float() + (scores >= least).float()) * keys - positions
    best = merit.masked_fill(is_future, -torch.inf).topk(count)
    return best.indices.int().masked_fill(best.values == -torch.inf, NO_KEY)


class KeyChooser:
    name = "torch, in strips"

    @torch.no_grad()
    @without_autocast
    def __call__(self, query: Tensor, key: Tensor, weights: Tensor, segments: Segments, count: int) -> Tensor:
        """For each query the `count` keys of the highest scores. The first three arguments are an `Index`."""
        choice, key = query.new_full((len(query), count), NO_KEY, dtype=torch.int32), at_least_fp32(key)
        for queries, keys in segments:
            for rows in _strips(queries, query.shape[1] * len(keys), query):
                seen = key[keys.start : keys.stop - (queries.stop - rows.stop)]
                products = (at_least_fp32(query[rows]) @ seen.t()).relu_()
                best = _best((at_least_fp32(weights[rows, None]) @ products)[:, 0], count)
                choice[rows, : best.shape[1]] = best
        return choice


class _Strip:
    """Some queries with their chosen keys, in at least fp32."""

    def __init__(self, of: Attending, rows: slice, count: int) -> None:
        choice = of.choice[rows, :count]
        self.rows, self.is_unused = rows, (choice == NO_KEY).unsqueeze(1)
        self._places = (choice.clamp(min=0) + of.segments.first_keys[rows]).flatten()
        self.query, self.key = at_least_fp32(of.query[rows]), self.chosen(of.key)
        self.value = self.key[..., : of.value_width]
        self.scores = (self.query @ self.key.mT).mul_(of.scale).masked_fill_(self.is_unused, -torch.inf)

    @classmethod
    def all(cls, of: Attending) -> Iterator["_Strip"]:
        count = min(of.choice.shape[1], max(of.segments.keys, default=0))
        strips = _strips(range(len(of.query)), count * max(of.query.shape[1:]), of.query)
        return (cls(of, rows, count) for rows in strips)

    def chosen(self, keys: Tensor) -> Tensor:
        """[keys, d] -> [queries, count, d]"""
        return at_least_fp32(keys.index_select(0, self._places)).unflatten(0, (len(self.is_unused), -1))

    def add_to_keys_(self, total: Tensor, grad: Tensor) -> None:
        total.index_add_(0, self._places, grad.flatten(0, 1))


class _Attend(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, query: Tensor, key: Tensor, kernel: "SparseAttention", of: Attending) -> tuple[Tensor, ...]:
        context, statistics = kernel.forward(of)
        ctx.kernel, ctx.settings = kernel, (of.segments, of.value_width, of.scale)
        ctx.save_for_backward(query, key, of.choice, context, statistics)
        ctx.mark_non_differentiable(statistics)
        return context, statistics

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, choice, context, statistics = ctx.saved_tensors
        return *ctx.kernel.backward(Attending(query, key, choice, *ctx.settings), context, statistics, grad), None, None


class SparseAttention:
    name = "torch, in strips"

    def __call__(self, of: Attending) -> tuple[Tensor, Tensor]:
        """The context [queries, heads, value width], and each softmax's largest score and sum, [2, queries, heads]."""
        return _Attend.apply(of.query, of.key, self, of)

    def forward(self, of: Attending) -> tuple[Tensor, Tensor]:
        context = of.query.new_empty(*of.query.shape[:2], of.value_width)
        statistics = at_least_fp32(of.query.new_zeros(2, *of.query.shape[:2]))
        for strip in _Strip.all(of):
            top = strip.scores.amax(-1, keepdim=True)
            total = (weights := strip.scores.sub_(top).exp_()).sum(-1, keepdim=True)
            context[strip.rows] = weights @ strip.value / total
            statistics[:, strip.rows] = torch.stack([top, total])[..., 0]
        return context, statistics

    def backward(self, of: Attending, context: Tensor, statistics: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_query, grad_key = of.query.new_empty(of.query.shape), at_least_fp32(of.key.new_zeros(of.key.shape))
        for strip in _Strip.all(of):
            weights, own_grad = strip.scores.softmax(-1), at_least_fp32(grad[strip.rows])
            grad_scores = (own_grad @ strip.value.mT).mul_(weights)
            grad_scores.sub_(weights * grad_scores.sum(-1, keepdim=True)).mul_(of.scale)
            grad_query[strip.rows] = grad_scores @ strip.key
            grad_chosen = grad_scores.mT @ strip.query
            grad_chosen[..., : of.value_width] += weights.mT @ own_grad
            strip.add_to_keys_(grad_key, grad_chosen)
        return grad_query, grad_key.to(of.key.dtype)


class _WithKnownGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: Index, *index: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *((at_least_fp32(grad) * factor).to(grad.dtype) for grad in ctx.saved_tensors)


class IndexerLoss:
    name = "torch, in strips"

    def __call__(self, index: Index, of: Attending, statistics: Tensor) -> Tensor:
        """The sum over the queries of KL(p || softmax of the index's scores), both on the chosen keys.

        p is the mean of attention's weights over its heads. Only the `index` gets gradients.
        """
        with torch.no_grad():
            loss, grads = self.with_grads(statistics, index, of)
        return _WithKnownGrads.apply(loss, grads, *index)

    @without_autocast
    def with_grads(self, statistics: Tensor, index: Index, of: Attending) -> tuple[Tensor, Index]:
        grad_query, grad_weights = (x.new_empty(x.shape) for x in (index.query, index.weights))
        grad_key = at_least_fp32(index.key.new_zeros(index.key.shape))
        loss = grad_key.new_zeros(())
        for strip in _Strip.all(of):
            target = strip.scores.softmax(-1).mean(1, keepdim=True)
            query, weights = (at_least_fp32(x[strip.rows]) for x in (index.query, index.weights.unsqueeze(1)))
            products = (query @ (key := strip.chosen(index.key)).mT).relu_()
            logs = (weights @ products).masked_fill_(strip.is_unused, -torch.inf).log_softmax(-1)
            loss += (target * (target.log() - logs)).masked_fill_(target == 0, 0).sum()
            grad_scores = logs.exp() - target
            grad_weights[strip.rows] = (products @ grad_scores.mT)[..., 0]
            grad_products = (weights.mT * grad_scores).masked_fill_(products == 0, 0)
            grad_query[strip.rows] = grad_products @ key
            strip.add_to_keys_(grad_key, grad_products.mT @ query)
        return loss, Index(grad_query, grad_key.to(index.key.dtype), grad_weights)
