"""The ops of sparse attention beside their formulas, in the sizes that Ascend's kernels take."""

import torch
from torch import Tensor

from megatron_npu.core.ops.cases import Maker, OpCase
from megatron_npu.core.ops.kernels import Kernels
from megatron_npu.core.ops.sparse_attention import NO_KEY, Attending, Index, Segments

_HEADS, _LATENT, _WIDTH, _INDEX_WIDTH, _SCALE = 32, 512, 576, 128, 0.05
_LOSS_COUNT = 1024  # the least that the loss's kernel takes


def _segments(keys: int, place: torch.device) -> Segments:
    """A whole document, a single token, and the second half of a document."""
    return Segments((keys // 4 - 1, 1, 3 * keys // 8), (keys // 4 - 1, 1, 3 * keys // 4), place)


def _count(keys: int) -> int:
    return keys // 2


def _hidden(maker: Maker) -> Tensor:
    """[queries, keys]"""
    segments = _segments(maker.tokens // 2, maker.device)
    shapes = zip(segments.queries, segments.keys, strict=True)
    return torch.block_diag(*(torch.ones(q, k).tril(k - q) for q, k in shapes)).eq(0).to(maker.device)


def _index(maker: Maker, queries: int, keys: int) -> list[Tensor]:
    weights = maker.fixed(queries, _HEADS, scale=0.02).requires_grad_()
    return [maker.trained(queries, _HEADS, _INDEX_WIDTH), maker.trained(keys, _INDEX_WIDTH), weights]


def _scores(query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
    return (weights.unsqueeze(-1) * (query @ key.t()).relu()).sum(1)


def _choice_inputs(maker: Maker) -> list[Tensor]:
    hidden = _hidden(maker)
    index = [x.detach() for x in _index(maker, *hidden.shape)]
    return [*index, _scores(*(x.float() for x in index)), hidden]


def _chosen_scores(kernels: Kernels, query: Tensor, key: Tensor, weights: Tensor, scores: Tensor, _: Tensor) -> Tensor:
    """Their sum, in which it hardly shows if rounding has swapped two keys of nearly equal scores."""
    segments = _segments(len(key), key.device)
    choice = kernels.key_choice(query, key, weights, segments, _count(len(key)))
    places = choice.clamp(min=0) + segments.first_keys
    return scores.gather(1, places.long()).masked_fill(choice == NO_KEY, 0).sum(1)


def _best_scores(query: Tensor, key: Tensor, weights: Tensor, _: Tensor, hidden: Tensor) -> Tensor:
    best = _scores(query, key, weights).float().masked_fill(hidden, -torch.inf).topk(_count(len(key))).values
    return best.masked_fill(best == -torch.inf, 0).sum(1)


def _attention_inputs(maker: Maker, count: int | None = None) -> list[Tensor]:
    """The query, the key, a random choice, and a mask of all other keys."""
    queries, keys = (hidden := _hidden(maker).cpu()).shape
    count, first = count or _count(keys), _segments(keys, hidden.device).first_keys
    merit = maker.fixed(queries, keys, dtype=torch.float32).cpu().masked_fill(hidden, -torch.inf)
    best, choice = merit.topk(min(count, keys)), torch.full((queries, count), NO_KEY, dtype=torch.int32)
    choice[:, :keys] = (best.indices - first).masked_fill(best.values == -torch.inf, NO_KEY)
    hidden |= torch.ones_like(hidden).scatter(1, best.indices, False)
    on_device = choice.to(maker.device), hidden.to(maker.device)
    return [maker.trained(queries, _HEADS, _WIDTH), maker.trained(keys, _WIDTH), *on_device]


def _attending(query: Tensor, key: Tensor, choice: Tensor) -> Attending:
    return Attending(query, key, choice, _segments(len(key), key.device), _LATENT, _SCALE)


def _weights(query: Tensor, key: Tensor, hidden: Tensor) -> Tensor:
    return (_SCALE * query @ key.t()).masked_fill(hidden.unsqueeze(1), -torch.inf).softmax(-1)


def _loss_inputs(maker: Maker) -> list[Tensor]:
    query, key, choice, hidden = (x.detach() for x in _attention_inputs(maker, _LOSS_COUNT))
    return [query, key, choice, hidden, *_index(maker, *hidden.shape)]


def _loss(kernels: Kernels, query: Tensor, key: Tensor, choice: Tensor, _: Tensor, *index: Tensor) -> Tensor:
    of = _attending(query, key, choice)
    return kernels.indexer_loss(Index(*index), of, kernels.sparse_attention(of)[1]).repeat(8)


def _plain_loss(query: Tensor, key: Tensor, _: Tensor, hidden: Tensor, *index: Tensor) -> Tensor:
    target = _weights(query, key, hidden).mean(1)
    logs = _scores(*index).masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(hidden, 0)
    return (target * (target.clamp(min=torch.finfo(target.dtype).tiny).log() - logs)).sum().repeat(8)


SPARSE_CASES = (
    OpCase("sparse attention, choice of keys", _choice_inputs, _chosen_scores, _best_scores),
    OpCase(
        "sparse attention",
        _attention_inputs,
        lambda kernels, query, key, choice, _: kernels.sparse_attention(_attending(query, key, choice))[0],
        lambda query, key, _, hidden: _weights(query, key, hidden) @ key[:, :_LATENT],
    ),
    OpCase("sparse attention, indexer's loss", _loss_inputs, _loss, _plain_loss),
)
