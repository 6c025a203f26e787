"""Ascend's lightning indexer, sparse flash attention and indexer loss, on segments laid end to end."""

import itertools
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import HALVES, on_npu
from megatron_npu.core.ops.sparse_attention import Attending, Index, IndexerLoss, KeyChooser, Segments, SparseAttention

_LATENT, _ROTARY, _INDEX_WIDTH = 512, 64, 128
_CAUSAL_FROM_END = 3  # a value of `sparse_mode`
_ABSORBED = 2  # of `attention_mode`
_WHOLE_COUNTS = range(1024, 8193, 1024)


def _has_work(query: Tensor) -> bool:
    return on_npu(query) and len(query) > 0


def _same_half(*tensors: Tensor) -> dict[str, bool]:
    dtype = tensors[0].dtype
    return {"--bf16 or --fp16": dtype in HALVES and all(x.dtype == dtype for x in tensors)}


def _index_limits(index: Index) -> dict[str, bool]:
    return {**_same_half(*index), f"--index-head-dim {_INDEX_WIDTH}": index.key.shape[-1] == _INDEX_WIDTH}


def _latent_limits(of: Attending) -> dict[str, bool]:
    fits = (of.value_width, of.key.shape[-1]) == (_LATENT, _LATENT + _ROTARY)
    return {**_same_half(of.query, of.key), f"--kv-lora-rank {_LATENT} and --qk-pos-emb-head-dim {_ROTARY}": fits}


def _in_kernel_layout(index: Index) -> Index:
    return Index(index.query.contiguous(), index.key.unsqueeze(1).contiguous(), index.weights.contiguous())


def _parts(of: Attending) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """The query and the key without their rotary channels, the choice, and the options that all kernels take."""
    query, key = ([part.contiguous() for part in x.split(_LATENT, -1)] for x in (of.query, of.key.unsqueeze(1)))
    options = {"query_rope": query[1], "key_rope": key[1], "scale_value": of.scale, "sparse_mode": _CAUSAL_FROM_END}
    return query[0], key[0], of.choice.unsqueeze(1).contiguous(), options


class AscendKeyChooser(KeyChooser):
    name = "npu_lightning_indexer"

    @torch.no_grad()
    def __call__(self, query: Tensor, key: Tensor, weights: Tensor, segments: Segments, count: int) -> Tensor:
        limits = {
            **_index_limits(index := Index(query, key, weights)),
            "an --index-n-heads of at most 64": query.shape[1] <= 64,
            "an --index-topk up to 2048, or a multiple of 1024 up to 8192": count <= 2048 or count in _WHOLE_COUNTS,
        }
        if not (_has_work(query) and within_limits("The indexer", limits)):
            return super().__call__(query, key, weights, segments, count)
        choice, _ = torch.ops.npu.npu_lightning_indexer(
            *_in_kernel_layout(index),
            actual_seq_lengths_query=segments.ends[0],
            actual_seq_lengths_key=segments.ends[1],
            layout_query="TND",
            layout_key="TND",
            sparse_count=count,
            sparse_mode=_CAUSAL_FROM_END,
        )
        return choice.squeeze(1)


class AscendSparseAttention(SparseAttention):
    name = "npu_sparse_flash_attention"

    def __call__(self, of: Attending) -> tuple[Tensor, Tensor]:
        heads = of.query.shape[1]
        limits = {**_latent_limits(of), "a power of two up to 128 as the number of heads": 128 % heads == 0}
        is_fused = _has_work(of.query) and within_limits("Sparse attention", limits)
        return super().__call__(of) if is_fused else SparseAttention()(of)

    def forward(self, of: Attending) -> tuple[Tensor, Tensor]:
        query, key, choice, options = _parts(of)
        context, top, total = torch.ops.npu.npu_sparse_flash_attention(
            *(query, key, key, choice),
            actual_seq_lengths_query=of.segments.ends[0],
            actual_seq_lengths_kv=of.segments.ends[1],
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="TND",
            attention_mode=_ABSORBED,
            return_softmax_lse=True,
            **options,
        )
        return context, torch.cat([top, total])

    def backward(self, of: Attending, context: Tensor, statistics: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        query, key, choice, options = _parts(of)
        grad_query, grad_key, grad_value, *rotary = torch.ops.npu.npu_sparse_flash_attention_grad(
            *(query, key, key, choice, grad.contiguous(), context, *statistics.split(1)),
            actual_seq_qlen=of.segments.ends[0],
            actual_seq_kvlen=of.segments.ends[1],
            sparse_block_size=1,
            layout="TND",
            attention_mode=_ABSORBED,
            **options,
        )
        return torch.cat([grad_query, rotary[0]], -1), torch.cat([grad_key + grad_value, rotary[1]], -1).squeeze(1)


class AscendIndexerLoss(IndexerLoss):
    name = "npu_sparse_lightning_indexer_grad_kl_loss"

    def with_grads(self, statistics: Tensor, index: Index, of: Attending) -> tuple[Tensor, Index]:
        queries, keys = of.segments.queries, of.segments.keys
        limits = {
            **_latent_limits(of),
            **_index_limits(index),
            "a --num-attention-heads of 32, 64 or 128": of.query.shape[1] in (32, 64, 128),
            "an --index-n-heads of 32 or 64": index.query.shape[1] in (32, 64),
            "an --index-topk that is a multiple of 1024 up to 8192": of.choice.shape[1] in _WHOLE_COUNTS,
            "at most 8192 queries of one document on a rank": max(queries, default=0) <= 8192,
            "documents of at most 131072 tokens": max(keys, default=0) <= 2**17,
            "at most 256 documents in a micro-batch": len(keys) <= 256,
        }
        if not (_has_work(of.query) and within_limits("The indexer's loss", limits)):
            return super().with_grads(statistics, index, of)
        query, key, choice, options = _parts(of)
        grad_query, grad_key, grad_weights, loss = torch.ops.npu.npu_sparse_lightning_indexer_grad_kl_loss(
            *(query, key, *_in_kernel_layout(index), choice, *statistics.contiguous().split(1)),
            actual_seq_qlen=list(itertools.accumulate(queries)),
            actual_seq_klen=list(itertools.accumulate(keys)),
            layout="TND",
            **options,
        )
        return loss[0], Index(grad_query, grad_key.squeeze(1), grad_weights)
