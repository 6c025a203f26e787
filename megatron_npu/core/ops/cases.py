"""Test cases that pair each op on this device with its formula in plain torch, for `doctor` and the tests."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.activations import Formula, kernel_for, quick_gelu
from megatron_npu.core.ops.adamw import AdamW, AdamWState, AdamWStep, PlainAdamW
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.ops.blockwise_attention import attend_in_blocks
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import Kernels, choose_kernels
from megatron_npu.core.ops.norm import PlainRMSNorm, plain_rms_norm
from megatron_npu.core.ops.permute import Routing, permute, unpermute, with_gradient_to
from megatron_npu.core.ops.rotary import HeadNorms, PlainRotary
from megatron_npu.core.ops.swiglu import PlainSwiGLU

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_EXPERTS, _TOPK, _HEADS, _KEY_HEADS = 8, 2, 8, 2
_INSIDE = slice(1, -1)  # in training, weights and their gradients lie among others in one buffer


@dataclasses.dataclass
class Maker:
    """Makes seeded inputs, which are either small or large enough to time an accelerator."""

    device: torch.device
    dtype: torch.dtype
    large: bool

    def __post_init__(self) -> None:
        self.tokens, self.width, self.head = (4096, 2048, 128) if self.large else (48, 64, 32)
        self._generator = torch.Generator().manual_seed(0)

    def fixed(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(self.device, dtype or self.dtype)

    def trained(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fixed(*shape, dtype=dtype).requires_grad_()


def outputs_and_grads(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, then the gradient of each input that requires one."""
    output, wanted = function(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    if not wanted:
        return [output]
    grad = _output_grad(output.shape, output.dtype, output.device)
    return [output.detach(), *torch.autograd.grad(output, wanted, grad)]


@functools.lru_cache(maxsize=2)  # keeps the random draw out of timings
def _output_grad(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Multiples of 1/8, which every dtype holds exactly."""
    return (torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(1)) / 8).to(device, dtype)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest expected value; infinite for NaN or another shape."""
    if actual.shape != expected.shape:
        return math.inf
    error = float((actual.float() - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    return math.inf if math.isnan(error) else error


@dataclasses.dataclass(frozen=True)
class OpCase:
    name: str
    make: Callable[[Maker], list[Tensor]]
    run: Callable[..., Tensor]  # takes the kernels first
    plain: Callable[..., Tensor]
    choice: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `choose_kernels`

    def fast(self, dtype: torch.dtype) -> Callable[..., Tensor]:
        return functools.partial(self.run, choose_kernels(dtype, **self.choice))

    def inputs(self, device: torch.device | str, dtype: torch.dtype, large: bool = False) -> list[Tensor]:
        return self.make(Maker(torch.device(device), dtype, large))

    def error(self, device: torch.device | str, dtype: torch.dtype, large: bool = False) -> float:
        """The largest relative error of the output and the gradients, against the plain version in fp32."""
        inputs = self.inputs(device, dtype, large)
        wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
        actual, expected = outputs_and_grads(self.fast(dtype), inputs), outputs_and_grads(self.plain, wide)
        return max(map(relative_error, actual, expected))


def _counts(rows: Tensor) -> list[int]:
    """The rows of each expert. They are uneven, and one expert has none."""
    counts = [len(rows) * share // 16 - bool(share) for share in (3, 0, 1, 4, 2, 1, 3)]
    return [*counts, len(rows) - sum(counts)]


def _product_case(name: str, transposed: bool) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        inner, outer = maker.width, maker.width // 2
        weights = maker.fixed(_EXPERTS + 2, outer, inner).mT if transposed else maker.fixed(_EXPERTS + 2, inner, outer)
        return [maker.fixed(maker.tokens, inner), weights[_INSIDE]]

    def fast(kernels: Kernels, rows: Tensor, weights: Tensor) -> Tensor:
        return kernels.grouped.forward(rows, weights, RowGroups.of(_counts(rows), rows))

    def plain(rows: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([own @ weight for own, weight in zip(rows.split(_counts(rows)), weights, strict=True)])

    return OpCase(name, make, fast, plain)


def _weight_grad_case(name: str, dtype: torch.dtype | None, transposed: bool = False) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        inner, outer = maker.width, maker.width // 2
        shape = (outer, inner) if transposed else (inner, outer)
        total = maker.fixed(_EXPERTS + 2, *shape, scale=maker.tokens**0.5, dtype=dtype)
        return [total.mT if transposed else total, maker.fixed(maker.tokens, inner), maker.fixed(maker.tokens, outer)]

    def fast(kernels: Kernels, total: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
        total = total.clone()
        kernels.grouped.add_weight_grad_(total[_INSIDE], rows, grad, RowGroups.of(_counts(rows), rows))
        return total

    def plain(total: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
        pairs = zip(rows.split(_counts(rows)), grad.split(_counts(rows)), strict=True)
        return total + F.pad(torch.stack([own.t() @ own_grad for own, own_grad in pairs]), (0, 0, 0, 0, 1, 1))

    return OpCase(name, make, fast, plain)


def _dense_inputs(maker: Maker) -> list[Tensor]:
    total = maker.fixed(maker.width // 2, maker.width, scale=maker.tokens**0.5, dtype=torch.float32)
    return [total, maker.fixed(maker.tokens, maker.width), maker.fixed(maker.tokens, maker.width // 2)]


def _dense_weight_grad(kernels: Kernels, total: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
    kernels.dense.add_weight_grad_(total := total.clone(), rows, grad)
    return total


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """On [s, b, heads, d], with all scores at once. A query that sees no key gets zeros."""
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = scale * torch.einsum("sbnd,tbnd->bnst", query, key)
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(hidden, torch.finfo(query.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bnst,tbnd->sbnd", scores.softmax(-1)[..., : len(key)].masked_fill(hidden, 0), value)


def _documents(length: int) -> list[int]:
    return [1, length // 2, length // 4 - 1, length - length // 2 - length // 4]


def _attention_case(
    name: str,
    *,
    packed: bool = False,
    masked: bool = False,
    cached: bool = False,
    latent: bool = False,
    windowed: bool = False,
    has_sinks: bool = False,
    cap: float | None = None,
    **choice: Any,
) -> OpCase:
    def window(keys: int) -> int | None:
        return keys // 5 if windowed else None

    def make(maker: Maker) -> list[Tensor]:
        keys, width = maker.tokens, maker.head * 3 // 2 if latent else maker.head
        queries, key_heads = keys // 4 if cached else keys, _HEADS if latent else _KEY_HEADS
        hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        hidden |= torch.ones_like(hidden).tril(keys - queries - (window(keys) or keys))
        if packed:
            starts = torch.tensor(list(itertools.accumulate(_documents(keys))))
            document = torch.bucketize(torch.arange(keys), starts, right=True)
            hidden |= document[:, None] != document
        hidden = hidden.to(maker.device)
        if masked:  # some keys of each query, and all of the first one's
            hidden = maker.fixed(1, 1, queries, keys) > 0
            hidden[..., 0, :] = True
        shapes = (queries, 1, _HEADS, width), (keys, 1, key_heads, width), (keys, 1, key_heads, maker.head)
        return [*(maker.trained(*shape) for shape in shapes), hidden, *([maker.trained(_HEADS)] if has_sinks else [])]

    def fast(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, sinks: Any = None) -> Tensor:
        hiding = {"mask": hidden if masked else None, "window": window(len(key)), "sinks": sinks, "cap": cap}
        hiding["documents"] = _documents(len(key)) if packed else None
        return kernels.attention(query, key, value, scale=query.shape[-1] ** -0.5, **hiding)

    def plain(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, sinks: Tensor | None = None) -> Tensor:
        return plain_attention(query, key, value, hidden, query.shape[-1] ** -0.5, sinks, cap)

    return OpCase(name, make, fast, plain, choice)


def _ring_case(name: str, windowed: bool, **choice: Any) -> OpCase:
    """The sequence in four chunks, whose blocks are merged as those of a ring are."""

    def fast(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor) -> Tensor:
        window, documents = len(key) // 5, _documents(len(key))
        pattern = Pattern(query.shape[-1] ** -0.5, window=window if windowed else None, documents=documents)
        chunks = tuple(range(n * len(key) // 4, (n + 1) * len(key) // 4) for n in range(4))
        return attend_in_blocks(kernels.attention.blocks, query, key, value, pattern, chunks)[0]

    return dataclasses.replace(_attention_case(name, packed=True, windowed=windowed, **choice), run=fast)


def _joined(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _tables(maker: Maker) -> list[Tensor]:
    angles = maker.fixed(maker.tokens, 1, 1, maker.head // 2, scale=3, dtype=torch.float32).repeat(1, 1, 1, 2)
    return [angles.cos(), angles.sin()]


def _qkv_inputs(maker: Maker) -> list[Tensor]:
    mixed = maker.trained(maker.tokens, 2, _KEY_HEADS, _HEADS // _KEY_HEADS + 2, maker.head)
    return [mixed, maker.trained(maker.head), maker.trained(maker.head), *_tables(maker)]


def _qkv(kernels: Kernels, mixed: Tensor, query_weight: Tensor, key_weight: Tensor, *tables: Any) -> Tensor:
    norms = HeadNorms(kernels.rms_norm, query_weight, key_weight, 0.1)
    return _joined(*kernels.rotary.split_norm_rotate(mixed, norms, *tables))


def _routed(maker: Maker, has_empty_slots: bool = False) -> list[Tensor]:
    """With empty slots a third of the tokens have no row, as on a rank that gathers all tokens or drops some."""
    experts = maker.fixed(maker.tokens, _EXPERTS, dtype=torch.float32).topk(_TOPK).indices.int()
    if has_empty_slots:
        experts[::3] = _EXPERTS
    return [maker.trained(maker.tokens, maker.width), maker.trained(maker.tokens, _TOPK), experts]


def _to_experts_and_back(kernels: Kernels, tokens: Tensor, weights: Tensor, experts: Tensor, gaps: bool) -> Tensor:
    """Expert e multiplies its rows by 1 + e, so a row in the wrong place shows."""
    permuter = kernels.permutation
    counts = permuter.count(experts, _EXPERTS + gaps)[0, :_EXPERTS]
    order, probs = permuter.sort(Routing(experts, weights, counts, gaps))
    row = torch.arange(order.rows, dtype=torch.int32, device=tokens.device)
    factor = 1 + (row[:, None] >= counts.cumsum(0, dtype=torch.int32)).sum(1, dtype=tokens.dtype)
    rows = permute(tokens, permuter, order) * (with_gradient_to(weights, probs, order) * factor)[:, None]
    return unpermute(rows, permuter, order)


def _permutation_case(name: str, gaps: bool, **choice: Any) -> OpCase:
    def plain(tokens: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        return tokens * (weights * (1 + experts) * (experts < _EXPERTS)).sum(1, keepdim=True)

    make, run = functools.partial(_routed, has_empty_slots=gaps), functools.partial(_to_experts_and_back, gaps=gaps)
    return OpCase(name, make, run, plain, choice)


def _embedding_inputs(maker: Maker) -> list[Tensor]:
    """Low ids are frequent, as in real text."""
    ids = maker.fixed(maker.tokens, scale=maker.tokens**0.25, dtype=torch.float32).square().long() % maker.tokens
    return [*maker.fixed(2, maker.tokens, maker.width, dtype=torch.float32), ids]


def _embedding_grad(kernels: Kernels, total: Tensor, grad: Tensor, ids: Tensor) -> Tensor:
    kernels.embedding.add_grad_(total := total.clone(), ids, grad)
    return total


def _adam_inputs(maker: Maker) -> list[Tensor]:
    """The weights, the gradients and the two moments, which are fp32 in every training; then the model's weights."""
    state = maker.fixed(4, maker.tokens * maker.width, dtype=torch.float32)
    state[3].abs_()
    return [state, maker.fixed(state.shape[1])]


def _adam_step(kernel: AdamW, state: Tensor, copy: Tensor) -> Tensor:
    (params, grads, means, squares), copy = state.clone(), copy.clone()
    step = AdamWStep(3, lr=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2, grad_factor=0.5)
    kernel.step_(AdamWState([params], [grads], [means], [squares], copies=[copy]), step)
    return _joined(params, means, squares, copy.float())


_CLAMPED = Formula(quick_gelu, gated=True, limit=1.0, offset=1.0)
_PLAIN = Kernels(rms_norm=PlainRMSNorm(), rotary=PlainRotary())
CASES: tuple[OpCase, ...] = (
    _product_case("grouped matmul", transposed=False),
    _product_case("grouped matmul, input gradient", transposed=True),
    _weight_grad_case("grouped weight gradient", None),
    _weight_grad_case("grouped weight gradient, into fp32", torch.float32),
    _weight_grad_case("grouped weight gradient, transposed", torch.float32, transposed=True),
    OpCase("dense weight gradient, into fp32", _dense_inputs, _dense_weight_grad, lambda sum, x, dy: sum + dy.t() @ x),
    _attention_case("attention, causal"),
    _attention_case("attention, packed", packed=True),
    _attention_case("attention, masked", masked=True),
    _attention_case("attention, cached keys", cached=True),
    _attention_case("attention, narrow values", latent=True),
    _attention_case("attention, padded values", latent=True, pads_values=True),
    _attention_case("attention, window", windowed=True),
    _attention_case("attention, window, packed, sinks", windowed=True, packed=True, has_sinks=True),
    _attention_case("attention, window, cached keys", windowed=True, cached=True),
    _attention_case("attention, sinks, masked", masked=True, has_sinks=True),
    _attention_case("attention, sinks, narrow values", latent=True, has_sinks=True),
    _ring_case("attention, ring's blocks", windowed=False),
    _ring_case("attention, ring's blocks, window", windowed=True),
    _ring_case("attention, blocks merged in a kernel", windowed=False, fuses_merge=True),
    OpCase(
        "RMSNorm",
        lambda maker: [maker.trained(maker.tokens, 2, maker.width), maker.trained(maker.width)],
        lambda kernels, x, weight: kernels.rms_norm(x, weight, 0.1),
        functools.partial(plain_rms_norm, eps=0.1),
    ),
    OpCase(
        "RMSNorm of a sum",
        lambda m: [m.trained(m.tokens, 2, m.width), m.trained(m.tokens, 2, m.width), m.trained(m.width)],
        lambda kernels, *inputs: _joined(*kernels.rms_norm.of_sum(*inputs, 0.1)),
        lambda x, residual, weight: _joined(plain_rms_norm(x + residual, weight, 0.1), x + residual),
    ),
    OpCase(
        "SwiGLU",
        lambda maker: [maker.trained(maker.tokens, 2, 2 * maker.width)],
        lambda kernels, hidden: kernels.swiglu(hidden),
        PlainSwiGLU(),
    ),
    OpCase(
        "SwiGLU, weighted",
        lambda m: [m.trained(m.tokens, 2 * m.width), m.trained(m.tokens, 1, dtype=torch.float32)],
        lambda kernels, hidden, weights: kernels.swiglu(hidden, weights),
        PlainSwiGLU(),
    ),
    OpCase(
        "SwiGLU, clamped and weighted",
        lambda m: [m.trained(m.tokens, 2 * m.width), m.trained(m.tokens, 1, dtype=torch.float32)],
        lambda kernels, hidden, weights: kernel_for(_CLAMPED, kernels.swiglu)(hidden, weights),
        _CLAMPED,
    ),
    OpCase(
        "RoPE",
        lambda maker: [maker.trained(maker.tokens, 2, _HEADS, maker.head), *_tables(maker)],
        lambda kernels, *inputs: kernels.rotary(*inputs),
        PlainRotary(),
    ),
    OpCase("QKV split, QK norm and RoPE", _qkv_inputs, _qkv, functools.partial(_qkv, _PLAIN)),
    _permutation_case("dispatch and combine", gaps=False),
    OpCase(
        "AdamW",
        _adam_inputs,
        lambda kernels, *inputs: _adam_step(kernels.adamw, *inputs),
        functools.partial(_adam_step, PlainAdamW()),
    ),
)
# Ascend has no kernel for these.
TORCH_CASES = (
    _attention_case("attention, capped scores", windowed=True, cap=2.0),
    _permutation_case("dispatch and combine, dropped tokens", gaps=True),
    OpCase("embedding's gradient", _embedding_inputs, _embedding_grad, lambda sum, dy, ids: sum.index_add(0, ids, dy)),
)
# What an accelerator runs without the flags for its fused kernels.
_FLAGGED = (
    "attention, causal",
    "attention, narrow values",
    "attention, ring's blocks, window",
    "RMSNorm",
    "SwiGLU, weighted",
    "RoPE",
    "dispatch and combine",
)
PORTABLE_CASES = tuple(
    dataclasses.replace(case, name=f"{case.name}, no flag", choice={"flagged": ()})
    for case in CASES
    if case.name in _FLAGGED
)
