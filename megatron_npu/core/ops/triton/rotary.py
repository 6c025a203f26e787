"""The QKV split, the norm of each head and RoPE, in one pass over memory in forward and one in backward.

The kernels see heads as [tokens, groups, heads of a group, d], where only the last axis must be contiguous. A head has
three parts: the two halves that are rotated together, and the rest.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.rotary import HeadNorms, Rotary, Rotation
from megatron_npu.core.ops.triton import blocks, launch, power_of_two, takes

_TILE = 2048  # elements


@triton.jit
def _load_heads(
    start: tl.tensor, inside: tl.tensor, D: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pair, other = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, REST)[None, :]
    low = tl.load(start + pair, mask=inside & (pair < HALF), other=0.0).to(tl.float32)
    high = tl.load(start + HALF + pair, mask=inside & (pair < HALF), other=0.0).to(tl.float32)
    return low, high, tl.load(start + other, mask=inside & (other < D), other=0.0).to(tl.float32)


@triton.jit
def _store_heads(
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    rest: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    pair, other = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, REST)[None, :]
    tl.store(start + pair, low, mask=inside & (pair < HALF))
    tl.store(start + HALF + pair, high, mask=inside & (pair < HALF))
    tl.store(start + other, rest, mask=inside & (other < D))


@triton.jit
def _rotate_pairs(
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    cos_scale: tl.tensor,
    sin_scale: tl.tensor,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, PAIRS)[None, :]
    cosine = (
        tl.load(cos + position * 2 * HALF + pair, mask=inside & (pair < HALF), other=0.0).to(tl.float32) * cos_scale
    )
    sine = tl.load(sin + position * 2 * HALF + pair, mask=inside & (pair < HALF), other=0.0).to(tl.float32) * sin_scale
    return low * cosine - high * sine, high * cosine + low * sine


@triton.jit
def _row_sums(low: tl.tensor, high: tl.tensor, rest: tl.tensor) -> tl.tensor:
    return (tl.sum(low + high, 1) + tl.sum(rest, 1))[:, None]


@triton.jit
def _norm_rope(
    rotated: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cos_scale: tl.tensor,
    sin_scale: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    heads_per_position: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, position = head < count, (head // heads_per_position).to(tl.int64)
    at = (head // (GROUPS * HEADS)).to(tl.int64) * token_stride
    at += (head // HEADS % GROUPS).to(tl.int64) * group_stride + (head % HEADS).to(tl.int64) * head_stride
    low, high, rest = _load_heads(x + at, inside, D, HALF, PAIRS, REST)
    if weight is not None:
        gain_low, gain_high, gain_rest = _load_heads(weight, True, D, HALF, PAIRS, REST)
        inverse = tl.rsqrt(_row_sums(low * low, high * high, rest * rest) / D + eps)
        low, high, rest = low * inverse * gain_low, high * inverse * gain_high, rest * inverse * gain_rest
    low, high = _rotate_pairs(low, high, cos, sin, position, inside, cos_scale, sin_scale, HALF, PAIRS)
    _store_heads(rotated + head.to(tl.int64) * D, low, high, rest, inside, D, HALF, PAIRS, REST)


@triton.jit
def _norm_rope_backward(
    grad_rotated: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cos_scale: tl.tensor,
    sin_scale: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    heads_per_position: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`grad_x` has the strides of `x`. Each program writes one row of sums for the weight's gradient."""
    head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, position = head < count, (head // heads_per_position).to(tl.int64)
    at = (head // (GROUPS * HEADS)).to(tl.int64) * token_stride
    at += (head // HEADS % GROUPS).to(tl.int64) * group_stride + (head % HEADS).to(tl.int64) * head_stride
    a, b, c = _load_heads(grad_rotated + head.to(tl.int64) * D, inside, D, HALF, PAIRS, REST)
    a, b = _rotate_pairs(a, b, cos, sin, position, inside, cos_scale, -sin_scale, HALF, PAIRS)
    if weight is not None:
        low, high, rest = _load_heads(x + at, inside, D, HALF, PAIRS, REST)
        inverse = tl.where(inside, tl.rsqrt(_row_sums(low * low, high * high, rest * rest) / D + eps), 0.0)
        low, high, rest = low * inverse, high * inverse, rest * inverse
        sum_a, sum_b, sum_c = tl.sum(a * low, 0)[None, :], tl.sum(b * high, 0)[None, :], tl.sum(c * rest, 0)[None, :]
        _store_heads(partial_sums + tl.program_id(0).to(tl.int64) * D, sum_a, sum_b, sum_c, True, D, HALF, PAIRS, REST)
        gain_low, gain_high, gain_rest = _load_heads(weight, True, D, HALF, PAIRS, REST)
        a, b, c = a * gain_low, b * gain_high, c * gain_rest
        along = _row_sums(a * low, b * high, c * rest) / D
        a, b, c = (a - low * along) * inverse, (b - high * along) * inverse, (c - rest * along) * inverse
    _store_heads(grad_x + at, a, b, c, inside, D, HALF, PAIRS, REST)


def _arguments(
    heads: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, scale: float, eps: float, direction: int = 1
) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the arguments from `x` on."""
    count, width, half = heads.shape[:3].numel(), heads.shape[3], cos.shape[-1] // 2
    rows = max(_TILE // power_of_two(width), 1)
    return blocks(count, rows), (
        *(heads, weight, cos, sin, float(scale), float(scale * direction), float(eps)),
        *(count, count // cos.shape[:2].numel(), *heads.stride()[:3], *heads.shape[1:]),
        *(half, power_of_two(half), power_of_two(width - 2 * half), rows),
    )


def _rotate(scale: float, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    heads, rotated = (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, 1).unsqueeze(1), x.new_empty(x.shape)
    programs, arguments = _arguments(heads, None, cos, sin, scale, 0, direction)
    launch(_norm_rope, (programs,), rotated, *arguments)
    return rotated


def _queries_and_keys(mixed: Tensor) -> tuple[Tensor, Tensor]:
    tokens = mixed.flatten(0, 1)
    return tokens[:, :, :-2], tokens[:, :, -2:-1]


class _SplitNormRotate(torch.autograd.Function):
    """Keeps only `mixed`, of which the values are a view. Backward writes its gradient in one piece."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, cos: Tensor, sin: Tensor, scale: float, eps: float, *weights: Any) -> Any:
        ctx.save_for_backward(mixed, cos, sin, *weights)
        ctx.numbers, results = (scale, eps), []
        for heads, weight in zip(_queries_and_keys(mixed), weights, strict=True):
            results.append(mixed.new_empty(*mixed.shape[:2], heads.shape[1:3].numel(), mixed.shape[-1]))
            programs, arguments = _arguments(heads, weight, cos, sin, scale, eps)
            launch(_norm_rope, (programs,), results[-1], *arguments)
        return *results, mixed[:, :, :, -1].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (mixed, cos, sin, *weights), grad_weights = ctx.saved_tensors, []
        mixed = mixed.contiguous()
        grad_mixed = torch.empty_like(mixed)
        parts = zip(_queries_and_keys(mixed), _queries_and_keys(grad_mixed), weights, grads[:2], strict=True)
        for heads, grad_heads, weight, grad in parts:
            programs, arguments = _arguments(heads, weight, cos, sin, *ctx.numbers)
            sums = None if weight is None else mixed.new_empty(programs, len(weight), dtype=torch.float32)
            launch(_norm_rope_backward, (programs,), grad.contiguous(), grad_heads, sums, *arguments)
            grad_weights.append(None if sums is None else sums.sum(0).to(weight.dtype))
        grad_mixed[:, :, :, -1] = grads[2]
        return grad_mixed, None, None, None, None, *grad_weights


def _takes(x: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> bool:
    return takes(
        "RoPE",
        *(x, cos, sin, *weights),
        tables_for_each_position=cos.shape == sin.shape and cos.shape[:-1] in ((len(x), 1, 1), (*x.shape[:2], 1)),
        an_even_rotary_width_within_the_head=cos.shape[-1] % 2 == 0 and cos.shape[-1] <= x.shape[-1],
        a_head_size_of_at_most_1024=x.shape[-1] <= 1024,
        fewer_than_a_billion_heads=x.shape[:-1].numel() < 2**30,
        norms_as_wide_as_a_head=all(weight.shape == x.shape[-1:] for weight in weights),
    )


class TritonRotary(Rotary):
    name = "Triton, with the QKV split and the QK norm"

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
        if x.dim() != 4 or not _takes(x, cos, sin):
            return super().__call__(x, cos, sin, scale)
        return Rotation.apply(functools.partial(_rotate, scale), x, cos.contiguous(), sin.contiguous())

    def split_norm_rotate(
        self, mixed: Tensor, norms: HeadNorms | None, cos: Tensor, sin: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        weights = [] if norms is None else [norms.query_weight.contiguous(), norms.key_weight.contiguous()]
        if not _takes(mixed, cos, sin, *weights):
            return super().split_norm_rotate(mixed, norms, cos, sin, scale)
        tensors = (tensor.contiguous() for tensor in (mixed, cos, sin))
        return _SplitNormRotate.apply(*tensors, scale, 0 if norms is None else norms.eps, *(weights or (None, None)))
