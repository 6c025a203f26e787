"""CPU stand-ins for `npu_fusion_attention` and its gradient, in the layouts SBH and TND and sparse modes 1 to 4."""

import functools

import torch

from tests.core.ops.npu.kernels import require, require_one_float

_NO_WINDOW = 2147483647


@functools.cache
def _causal_pattern():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


class _Problem:
    """A call's arguments, checked, with query, key and value as [B, N, S, D] in fp32."""

    def __init__(self, query, key, value, head_num, layout, mask, mode, inner_precise, query_ends, key_ends, reach):
        self.reach = reach
        require(mode == 4 or reach == (_NO_WINDOW, _NO_WINDOW), "sparse_mode 4 for pre_tockens and next_tockens")
        require(layout in ("SBH", "TND"), "a layout that it knows; the stand-in has SBH and TND")
        require_one_float(query, key, value)
        require(query.dim() == key.dim() == value.dim() == 3, f"three axes in {layout}")
        require(key.shape[:2] == value.shape[:2], "as many values as keys")
        require(query.numel() and key.numel() and max(len(query), len(key)) <= 2**20, "1 to 2**20 tokens")
        self.layout, self.dtype = layout, query.dtype
        if layout == "SBH":
            require(query.shape[1] == key.shape[1], "one batch size")
            width = query.shape[2] // head_num
            require(query.shape[2] % head_num == 0 and key.shape[2] % width == 0, "whole heads of one size")
            key_heads = key.shape[2] // width
            require(value.shape[2] % key_heads == 0, "whole heads of values")
        else:
            require(query.shape[1] == head_num, "a head_num that counts the query's heads")
            key_heads = key.shape[1]
        require(1 <= head_num <= 256 and head_num % key_heads == 0, "1 to 256 heads, a multiple of the key's")
        self.group = head_num // key_heads
        self.query = self.by_head(query, head_num)
        self.key, self.value = (self.by_head(x, key_heads).repeat_interleave(self.group, 1) for x in (key, value))
        widths = [x.shape[3] for x in (self.query, self.key, self.value)]
        require(768 >= widths[0] == widths[1] >= widths[2] >= 1, "head sizes 768 >= Dq = Dk >= Dv")
        self.hidden = self._hidden(mask, mode, self._runs(query_ends, len(query)), self._runs(key_ends, len(key)))
        if self.hidden.all(-1).any():
            require(inner_precise == 2 and layout != "TND", "inner_precise=2, and no TND, if a query sees no key")

    def by_head(self, x, heads):
        return (x[:, None] if self.layout == "TND" else x.unflatten(2, (heads, -1))).permute(1, 2, 0, 3).float()

    def as_given(self, x):
        x = x.permute(2, 0, 1, 3)
        return (x[:, 0] if self.layout == "TND" else x.flatten(2)).to(self.dtype).contiguous()

    def _runs(self, ends, length):
        """For each token, its document, its place in that and the document's length."""
        require((ends is not None) == (self.layout == "TND"), "actual_seq_qlen and actual_seq_kvlen just for TND")
        ends = [length] if ends is None else ends
        lengths = torch.tensor([0, *ends]).diff()
        require(ends[-1] == length and lengths.min() > 0, f"running totals up to {length}, with no leading 0")
        require(len(ends) <= 1024, "at most 1024 documents")
        document = torch.arange(len(ends)).repeat_interleave(lengths)
        return document, torch.arange(length) - (torch.tensor(ends) - lengths)[document], lengths[document]

    def _hidden(self, mask, mode, queries, keys):
        (query_document, query_place, query_length), (key_document, key_place, key_length) = queries, keys
        apart = query_document[:, None] != key_document
        if mask is None:  # whatever sparse_mode says
            return apart
        require(mask.dtype in (torch.bool, torch.uint8), "a mask of bool or uint8")
        require(mode in (1, 2, 3, 4), "a sparse_mode that it knows; the stand-in has 1 to 4")
        if mode == 1:
            batch, heads = self.query.shape[:2]
            allowed = [()] if self.layout == "TND" else [(), (1, 1), (batch, 1), (batch, heads)]
            require(mask.shape[:-2] in allowed and mask.shape[-2:] == apart.shape, "a mask of full size")
            return apart | mask.bool()
        require(torch.equal(mask.bool(), _causal_pattern()), "the 2048 x 2048 mask that is True above the diagonal")
        if mode in (3, 4):
            query_place, key_place = query_place - query_length, key_place - key_length
        if mode == 4:
            require(min(self.reach) >= 0, "no negative pre_tockens or next_tockens, in the stand-in")
            ahead = key_place - query_place[:, None]
            return apart | (-ahead > self.reach[0]) | (ahead > self.reach[1])
        return apart | (key_place > query_place[:, None])

    def scores(self, scale):
        # A query that sees no key averages all values: finite, but not what torch gives.
        return (scale * self.query @ self.key.mT).masked_fill(self.hidden, -1e30)

    def kept(self, keep_prob, seed):
        require(0 < keep_prob <= 1, "a keep_prob in (0, 1]")
        if keep_prob == 1:
            return 1
        noise = torch.rand(*self.query.shape[:3], self.key.shape[2], generator=torch.Generator().manual_seed(seed))
        return (noise < keep_prob) / keep_prob

    def statistic(self, x, layout):
        """Without the layout, those of TND have its shape, but are stored by head."""
        require(
            layout in ("", "TND") and (not layout or self.layout == "TND"), 'a softmax_layout of "", or TND with TND'
        )
        x = x[..., None].expand(*x.shape, 8)
        if self.layout == "TND":
            return x[0].transpose(0, 1).contiguous() if layout else x.reshape(x.shape[2], -1, 8).contiguous()
        return x.contiguous()

    def read_statistic(self, x, layout):
        """The reverse, as [B, N, S, 1]."""
        require(x is not None, "softmax_max and softmax_sum")
        shape = self.statistic(self.query[..., 0], layout).shape
        require(x.shape == shape and x.dtype == torch.float32 and x.is_contiguous(), f"fp32 statistics {shape}")
        require((x == x[..., :1]).all(), "eight equal copies of each statistic")
        return (x.transpose(0, 1)[None] if layout else x.view(*self.query.shape[:3], 8))[..., :1]


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=_NO_WINDOW,
    next_tockens=_NO_WINDOW,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    gen_mask_parallel=True,
    sync=False,
    softmax_layout="",
):
    require(padding_mask is None, "no padding_mask")
    require(pse is prefix is None, "only what the stand-in implements")
    masking = atten_mask, sparse_mode, inner_precise, actual_seq_qlen, actual_seq_kvlen, (pre_tockens, next_tockens)
    problem = _Problem(query, key, value, head_num, input_layout, *masking)
    seed = 0 if keep_prob == 1 else int(torch.randint(2**62, ()))
    scores = problem.scores(scale)
    top = scores.amax(-1)
    total = (scores - top[..., None]).exp().sum(-1)
    context = problem.as_given((scores.softmax(-1) * problem.kept(keep_prob, seed)) @ problem.value)
    return context, *(problem.statistic(x, softmax_layout) for x in (top, total)), query.new_empty(0), seed, 0, 0


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    softmax_max=None,
    softmax_sum=None,
    attention_in=None,
    scale_value=1.0,
    keep_prob=1.0,
    pre_tockens=_NO_WINDOW,
    next_tockens=_NO_WINDOW,
    inner_precise=0,
    seed=0,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    softmax_layout="",
):
    """Like the kernel, it takes the weights and their mean gradient from the given statistics and output."""
    masking = atten_mask, sparse_mode, inner_precise, actual_seq_qlen, actual_seq_kvlen, (pre_tockens, next_tockens)
    problem = _Problem(query, key, value, head_num, input_layout, *masking)
    top, total = (problem.read_statistic(x, softmax_layout) for x in (softmax_max, softmax_sum))
    require(attention_in is not None and attention_in.shape == dy.shape, "an attention_in that is shaped like dy")
    require_one_float(query, dy, attention_in)
    weights, kept = (problem.scores(scale_value) - top).exp() / total, problem.kept(keep_prob, seed)
    dy, context = (problem.by_head(x, head_num) for x in (dy, attention_in))
    by_weight = dy @ problem.value.mT * kept
    by_score = scale_value * weights * (by_weight - (dy * context).sum(-1, keepdim=True))
    shared = by_score.mT @ problem.query, (weights * kept).mT @ dy
    grads = by_score @ problem.key, *(x.unflatten(1, (-1, problem.group)).sum(2) for x in shared)
    return *map(problem.as_given, grads), None, torch.empty(0)


def _keep(ctx, inputs, output):
    names = [argument.name for argument in torch.ops.npu.npu_fusion_attention.default._schema.arguments]
    ctx.given, ctx.seed = dict(zip(names, inputs, strict=True)), output[4]
    ctx.save_for_backward(*(ctx.given.pop(name) for name in ("query", "key", "value", "atten_mask")), *output[:3])


def _backward(ctx, dy, *_):
    (*inputs, mask, context, top, total), given = ctx.saved_tensors, ctx.given
    same = (
        "head_num",
        "input_layout",
        "keep_prob",
        "inner_precise",
        "actual_seq_qlen",
        "actual_seq_kvlen",
        "sparse_mode",
        "pre_tockens",
        "next_tockens",
        "softmax_layout",
    )
    results = {"attention_in": context, "softmax_max": top, "softmax_sum": total}
    grads = torch.ops.npu.npu_fusion_attention_grad(
        *inputs,
        dy,
        atten_mask=mask,
        scale_value=given["scale"],
        seed=ctx.seed,
        **results,
        **{name: given[name] for name in same},
    )
    return *grads[:3], *[None] * (len(ctx.needs_input_grad) - 3)


def npu_ring_attention_update(
    prev_attn_out, prev_softmax_max, prev_softmax_sum, cur_attn_out, cur_softmax_max, cur_softmax_sum
):
    require_one_float(prev_attn_out, cur_attn_out)
    require(prev_attn_out.dim() == 3 and prev_attn_out.shape == cur_attn_out.shape, "two outputs in SBH, shaped alike")
    (length, batch, _), heads = prev_attn_out.shape, prev_softmax_max.shape[1]
    for x in (prev_softmax_max, prev_softmax_sum, cur_softmax_max, cur_softmax_sum):
        require(x.shape == (batch, heads, length, 8) and x.dtype == torch.float32, "fp32 statistics [B, N, S, 8]")
    top = torch.maximum(prev_softmax_max, cur_softmax_max)
    shares = prev_softmax_sum * (prev_softmax_max - top).exp(), cur_softmax_sum * (cur_softmax_max - top).exp()
    merged = sum(
        out.unflatten(2, (heads, -1)) * (share / sum(shares))[..., :1].permute(2, 0, 1, 3)
        for out, share in zip((prev_attn_out, cur_attn_out), shares, strict=True)
    )
    return merged.flatten(2).to(cur_attn_out.dtype).contiguous(), top, sum(shares)


NEWER_KERNELS = {"npu_ring_attention_update": npu_ring_attention_update}  # which torch_npu 2.7.1 lacks
KERNELS = {kernel.__name__: kernel for kernel in (npu_fusion_attention, npu_fusion_attention_grad)}
DERIVATIVES = {"npu_fusion_attention": (_keep, _backward)}
