"""CPU stand-ins for the kernels of sparse attention, in the layout TND. See kernels.py for their rules."""

import itertools

import torch

from tests.core.ops.npu.kernels import HALVES, require, require_one_float

_ALL = 2**63 - 1


def _segments(query, key, query_ends, key_ends, sparse_mode, *layouts):
    require(set(layouts) == {"TND"} and sparse_mode == 3, "the layout TND, and causal attention from the end")
    require(query.dim() == key.dim() == 3 and key.shape[1] == 1 and len(query), "[T, N, D], with one key head")
    runs = []
    for ends, x in ((query_ends, query), (key_ends, key)):
        if torch.is_tensor(ends):
            require(ends.dtype == torch.int32, "lengths in int32")
            ends = ends.tolist()
        require(ends and ends == sorted(ends) and ends[-1] == len(x), f"running totals up to {len(x)}")
        runs.append([slice(*run) for run in itertools.pairwise([0, *ends])])
    return zip(*runs, strict=True)


def _require_inputs(*tensors):
    require_one_float(*tensors, among=HALVES)
    require(all(x.is_contiguous() for x in tensors), "contiguous tensors")


def _future(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def _index_scores(query, key, weights):
    require(query.shape[1] <= 64 and query.shape[2] == key.shape[2] == 128, "up to 64 index heads of 128")
    return torch.einsum(
        "tn,tns->ts", weights.float(), torch.einsum("tnd,sd->tns", query.float(), key[:, 0].float()).relu()
    )


def npu_lightning_indexer(
    query,
    key,
    weights,
    *,
    actual_seq_lengths_query=None,
    actual_seq_lengths_key=None,
    layout_query="BSND",
    layout_key="BSND",
    sparse_count=2048,
    sparse_mode=3,
):
    _require_inputs(query, key, weights)
    require(sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "a count to 2048, or n x 1024 to 8192")
    indices = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    for rows, keys in _segments(query, key, *lengths, sparse_mode, layout_query, layout_key):
        scores = _index_scores(query[rows], key[keys], weights[rows])
        values, order = scores.masked_fill(_future(*scores.shape), -torch.inf).sort(descending=True, stable=True)
        indices[rows, 0, : order.shape[1]] = order.masked_fill(values == -torch.inf, -1)[:, :sparse_count]
    return indices, query.new_empty(0)


def _hidden(indices, query, key, segments):
    """[T, keys]"""
    require(indices.dtype == torch.int32 and indices.is_contiguous(), "contiguous indices in int32")
    require(indices.shape[:2] == (len(query), 1), "indices [T, 1, count]")
    is_valid, hidden = indices[:, 0] >= 0, torch.ones(len(query), len(key), dtype=torch.bool)
    require(not (is_valid[:, 1:] & ~is_valid[:, :-1]).any(), "the valid indices of each row first")
    for rows, keys in segments:
        seen = (~_future(rows.stop - rows.start, keys.stop - keys.start)).sum(1)
        require(torch.equal(is_valid[rows].sum(1), seen.clamp(max=indices.shape[2])), "as many keys as there may be")
        require((indices[rows, 0] < seen[:, None]).all(), "indices that count from the segment's first key")
        for row in range(rows.start, rows.stop):
            hidden[row, keys.start + indices[row, 0, is_valid[row]].long()] = False
    return hidden


def _scores(query, key, query_rope, key_rope, hidden, scale):
    """[T, N, keys]"""
    _require_inputs(query, key, query_rope, key_rope)
    require((query.shape[2], key.shape[2], query_rope.shape[2], key_rope.shape[2]) == (512, 512, 64, 64), "512 + 64")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "a power of two of heads, up to 128")
    scores = query.float() @ key[:, 0].float().t() + query_rope.float() @ key_rope[:, 0].float().t()
    return (scale * scores).masked_fill(hidden[:, None], -torch.inf)


def _weights(scores, top, total):
    require(top.shape == total.shape == (1, *scores.shape[:2]), "statistics [1, T, N]")
    require(all(x.dtype == torch.float32 and x.is_contiguous() for x in (top, total)), "contiguous statistics in fp32")
    return (scores - top[0, ..., None]).exp() / total[0, ..., None]


def npu_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    actual_seq_lengths_query=None,
    actual_seq_lengths_kv=None,
    query_rope=None,
    key_rope=None,
    sparse_block_size=1,
    layout_query="BSND",
    layout_kv="BSND",
    sparse_mode=3,
    attention_mode=0,
    return_softmax_lse=False,
):
    require((sparse_block_size, attention_mode, return_softmax_lse) == (1, 2, True), "single keys, absorbed")
    segments = _segments(
        query, key, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode, layout_query, layout_kv
    )
    scores = _scores(query, key, query_rope, key_rope, _hidden(sparse_indices, query, key, segments), scale_value)
    top = scores.amax(-1)
    total = (scores - top[..., None]).exp().sum(-1)
    return (scores.softmax(-1) @ value[:, 0].float()).to(query.dtype), top[None], total[None]


def npu_sparse_flash_attention_grad(
    query,
    key,
    value,
    sparse_indices,
    d_out,
    out,
    softmax_max,
    softmax_sum,
    scale_value,
    sparse_block_size,
    query_rope=None,
    key_rope=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    layout="BSND",
    sparse_mode=3,
    pre_tokens=_ALL,
    next_tokens=_ALL,
    attention_mode=0,
):
    require((sparse_block_size, attention_mode) == (1, 2), "single keys, absorbed")
    require(pre_tokens == next_tokens == _ALL, "no window")
    _require_inputs(query, value, d_out, out)
    hidden = _hidden(
        sparse_indices, query, key, _segments(query, key, actual_seq_qlen, actual_seq_kvlen, sparse_mode, layout)
    )
    weights = _weights(_scores(query, key, query_rope, key_rope, hidden, scale_value), softmax_max, softmax_sum)
    grad = d_out.float()
    d_scores = scale_value * weights * (grad @ value[:, 0].float().t() - (grad * out.float()).sum(-1, keepdim=True))
    d_query, d_query_rope = (d_scores @ x[:, 0].float() for x in (key, key_rope))
    pairs = (d_scores, query), (weights, grad), (d_scores, query_rope)
    d_key, d_value, d_key_rope = (torch.einsum("tns,tnd->sd", left, right.float())[:, None] for left, right in pairs)
    return tuple(x.to(query.dtype) for x in (d_query, d_key, d_value, d_query_rope, d_key_rope))


def npu_sparse_lightning_indexer_grad_kl_loss(
    query,
    key,
    query_index,
    key_index,
    weights,
    sparse_indices,
    softmax_max,
    softmax_sum,
    scale_value,
    *,
    query_rope=None,
    key_rope=None,
    actual_seq_qlen=None,
    actual_seq_klen=None,
    layout="BSND",
    sparse_mode=3,
):
    _require_inputs(query, query_index, key_index, weights)
    require(query.shape[1] in (32, 64, 128) and sparse_indices.shape[2] % 1024 == 0, "32 to 128 heads, n x 1024 keys")
    hidden = _hidden(
        sparse_indices, query, key, _segments(query, key, actual_seq_qlen, actual_seq_klen, sparse_mode, layout)
    )
    target = _weights(_scores(query, key, query_rope, key_rope, hidden, scale_value), softmax_max, softmax_sum).sum(1)
    target = target / target.sum(-1, keepdim=True)
    logs = _index_scores(query_index, key_index, weights).masked_fill(hidden, -torch.inf).log_softmax(-1)
    loss = torch.where(target > 0, target * (target.log() - logs), 0).sum()
    products, d_scores = (query_index.float() @ key_index[:, 0].float().t()).relu(), (logs.exp() - target)[:, None]
    d_products = d_scores * weights.float()[..., None] * (products > 0)
    d_key = torch.einsum("tns,tnd->sd", d_products, query_index.float())[:, None]
    grads = d_products @ key_index[:, 0].float(), d_key, (d_scores * products).sum(-1)
    return *(x.to(query.dtype) for x in grads), loss[None]


KERNELS = {name: kernel for name, kernel in list(globals().items()) if name.startswith("npu_")}
