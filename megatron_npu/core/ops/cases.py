"""Each op as this device runs it, beside its formula in plain torch. `doctor` and the tests compare the two."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.adamw import adamw_step_, plain_adamw_step_
from megatron_npu.core.ops.attention import attention
from megatron_npu.core.ops.grouped_matmul import RowGroups, add_grouped_weight_grad_, grouped_matmul
from megatron_npu.core.ops.matmul import add_matmul_
from megatron_npu.core.ops.norm import plain_rms_norm, rms_norm
from megatron_npu.core.ops.permute import Permutation, chosen_pairs, permute, unpermute
from megatron_npu.core.ops.rotary import plain_rotary, rotary
from megatron_npu.core.ops.swiglu import swiglu

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_EXPERTS, _TOPK, _HEADS, _KEY_HEADS = 8, 2, 8, 2
_INSIDE = slice(1, -1)  # in training, weights and their gradients lie among others in one buffer


@dataclasses.dataclass
class Maker:
    """Seeded inputs: small ones, or large enough to time an accelerator."""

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


@functools.lru_cache(maxsize=2)  # so that drawing it is no part of a timing
def _output_grad(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Eighths, which every dtype holds exactly."""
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
    fast: Callable[..., Tensor]
    plain: Callable[..., Tensor]

    def inputs(self, device: torch.device | str, dtype: torch.dtype, large: bool = False) -> list[Tensor]:
        return self.make(Maker(torch.device(device), dtype, large))

    def error(self, device: torch.device | str, dtype: torch.dtype, large: bool = False) -> float:
        """The worst of the output and the gradients, against the plain version in fp32."""
        inputs = self.inputs(device, dtype, large)
        wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
        actual, expected = outputs_and_grads(self.fast, inputs), outputs_and_grads(self.plain, wide)
        return max(map(relative_error, actual, expected))


def _counts(rows: Tensor) -> list[int]:
    """Uneven, and one expert has none."""
    counts = [len(rows) * share // 16 - bool(share) for share in (3, 0, 1, 4, 2, 1, 3)]
    return [*counts, len(rows) - sum(counts)]


def _product_case(name: str, transposed: bool) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        inner, outer = maker.width, maker.width // 2
        weights = maker.fixed(_EXPERTS + 2, outer, inner).mT if transposed else maker.fixed(_EXPERTS + 2, inner, outer)
        return [maker.fixed(maker.tokens, inner), weights[_INSIDE]]

    def fast(rows: Tensor, weights: Tensor) -> Tensor:
        return grouped_matmul(rows, weights, RowGroups.of(_counts(rows), rows), npu_kernel=True)

    def plain(rows: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([own @ weight for own, weight in zip(rows.split(_counts(rows)), weights, strict=True)])

    return OpCase(name, make, fast, plain)


def _weight_grad_case(name: str, dtype: torch.dtype | None, transposed: bool = False) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        inner, outer = maker.width, maker.width // 2
        shape = (outer, inner) if transposed else (inner, outer)
        total = maker.fixed(_EXPERTS + 2, *shape, scale=maker.tokens**0.5, dtype=dtype)
        return [total.mT if transposed else total, maker.fixed(maker.tokens, inner), maker.fixed(maker.tokens, outer)]

    def fast(total: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
        total = total.clone()
        add_grouped_weight_grad_(total[_INSIDE], rows, grad, RowGroups.of(_counts(rows), rows), npu_kernel=True)
        return total

    def plain(total: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
        pairs = zip(rows.split(_counts(rows)), grad.split(_counts(rows)), strict=True)
        return total + F.pad(torch.stack([own.t() @ own_grad for own, own_grad in pairs]), (0, 0, 0, 0, 1, 1))

    return OpCase(name, make, fast, plain)


def _dense_inputs(maker: Maker) -> list[Tensor]:
    total = maker.fixed(maker.width // 2, maker.width, scale=maker.tokens**0.5, dtype=torch.float32)
    return [total, maker.fixed(maker.tokens, maker.width // 2).t(), maker.fixed(maker.tokens, maker.width)]


def _dense_weight_grad(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    add_matmul_(total := total.clone(), left, right)
    return total


def plain_attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """On [s, b, heads, d], with all scores at once. A query that sees no key gets zeros."""
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = (scale * torch.einsum("sbnd,tbnd->bnst", query, key)).masked_fill(hidden, torch.finfo(query.dtype).min)
    return torch.einsum("bnst,tbnd->sbnd", scores.softmax(-1).masked_fill(hidden, 0), value)


def _documents(length: int) -> list[int]:
    return [1, length // 2, length // 4 - 1, length - length // 2 - length // 4]


def _attention_case(
    name: str, *, packed: bool = False, masked: bool = False, cached: bool = False, latent: bool = False, **options: Any
) -> OpCase:
    def make(maker: Maker) -> list[Tensor]:
        keys, width = maker.tokens, maker.head * 3 // 2 if latent else maker.head
        queries, key_heads = keys // 4 if cached else keys, _HEADS if latent else _KEY_HEADS
        hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        if packed:
            starts = torch.tensor(list(itertools.accumulate(_documents(keys))))
            document = torch.bucketize(torch.arange(keys), starts, right=True)
            hidden |= document[:, None] != document
        hidden = hidden.to(maker.device)
        if masked:  # some keys of each query, and all of the first one's
            hidden = maker.fixed(1, 1, queries, keys) > 0
            hidden[..., 0, :] = True
        shapes = (queries, 1, _HEADS, width), (keys, 1, key_heads, width), (keys, 1, key_heads, maker.head)
        return [*(maker.trained(*shape) for shape in shapes), hidden]

    def fast(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, npu_kernel: bool = True) -> Tensor:
        hiding: dict[str, Any] = {"mask": hidden if masked else None}
        hiding["documents"] = _documents(len(key)) if packed else None
        return attention(query, key, value, scale=query.shape[-1] ** -0.5, npu_kernel=npu_kernel, **hiding, **options)

    def plain(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor) -> Tensor:
        return plain_attention(query, key, value, hidden, query.shape[-1] ** -0.5)

    return OpCase(name, make, fast, plain)


def _plain_swiglu(hidden: Tensor, weights: Tensor | None = None) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up if weights is None else (F.silu(gate) * up * weights).to(hidden.dtype)


def _rotary_inputs(maker: Maker) -> list[Tensor]:
    angles = maker.fixed(maker.tokens, 1, 1, maker.head // 2, scale=3, dtype=torch.float32).repeat(1, 1, 1, 2)
    return [maker.trained(maker.tokens, 2, _HEADS, maker.head), angles.cos(), angles.sin()]


def _routed(maker: Maker, copies: int) -> list[Tensor]:
    chosen = maker.fixed(maker.tokens, _EXPERTS, dtype=torch.float32).topk(_TOPK).indices
    routing_map = torch.zeros(maker.tokens, _EXPERTS, device=maker.device).scatter_(1, chosen, 1).bool()
    return [maker.trained(maker.tokens * copies, maker.width), routing_map]


def _permutation(routing_map: Tensor) -> Permutation:
    token_of_row, _ = chosen_pairs(routing_map, len(routing_map) * _TOPK)
    return Permutation.build(token_of_row, routing_map, npu_kernel=True, most_copies=_TOPK)


def _partly_routed(maker: Maker) -> list[Tensor]:
    """A third of the tokens have no row, as on a rank that gathers all tokens or drops some."""
    routing_map = _routed(maker, 0)[1]
    routing_map[::3] = False
    return [maker.trained(int(routing_map.sum()), maker.width), routing_map]


def _uneven_unpermute(rows: Tensor, routing_map: Tensor) -> Tensor:
    return unpermute(rows, Permutation.build(chosen_pairs(routing_map, len(rows))[0], routing_map))


def _plain_unpermute(rows: Tensor, routing_map: Tensor) -> Tensor:
    return rows.new_zeros(len(routing_map), rows.shape[1]).index_add(0, routing_map.t().nonzero()[:, 1], rows)


_ADAM: dict[str, Any] = {"step": 3, "lr": 0.5, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}


def _adam_inputs(maker: Maker) -> list[Tensor]:
    """The weights, the gradients and the two moments, which are fp32 in every training."""
    state = maker.fixed(4, maker.tokens * maker.width, dtype=torch.float32)
    state[3].abs_()
    return [state]


def _adam_step(state: Tensor) -> Tensor:
    state = state.clone()
    adamw_step_([state[0]], [state[1]], [state[2]], [state[3]], grad_factor=0.5, **_ADAM)
    return torch.cat([state[:1], state[2:]])


def _plain_adam_step(state: Tensor) -> Tensor:
    state = state.clone()
    plain_adamw_step_(state[0], state[1].mul_(0.5), state[2], state[3], **_ADAM)
    return torch.cat([state[:1], state[2:]])


CASES: tuple[OpCase, ...] = (
    _product_case("grouped matmul", transposed=False),
    _product_case("grouped matmul, input gradient", transposed=True),
    _weight_grad_case("grouped weight gradient", None),
    _weight_grad_case("grouped weight gradient, into fp32", torch.float32),
    _weight_grad_case("grouped weight gradient, transposed", torch.float32, transposed=True),
    OpCase("dense weight gradient, into fp32", _dense_inputs, _dense_weight_grad, lambda total, x, y: total + x @ y),
    _attention_case("attention, causal"),
    _attention_case("attention, packed", packed=True),
    _attention_case("attention, masked", masked=True),
    _attention_case("attention, cached keys", cached=True),
    _attention_case("attention, narrow values", latent=True),
    _attention_case("attention, padded values", latent=True, pad_values=True),
    OpCase(
        "RMSNorm",
        lambda maker: [maker.trained(maker.tokens, 2, maker.width), maker.trained(maker.width)],
        functools.partial(rms_norm, eps=0.1, npu_kernel=True),
        functools.partial(plain_rms_norm, eps=0.1),
    ),
    OpCase(
        "SwiGLU",
        lambda maker: [maker.trained(maker.tokens, 2, 2 * maker.width)],
        functools.partial(swiglu, npu_kernel=True),
        _plain_swiglu,
    ),
    OpCase(
        "SwiGLU, weighted",
        lambda m: [m.trained(m.tokens, 2 * m.width), m.trained(m.tokens, 1, dtype=torch.float32)],
        functools.partial(swiglu, npu_kernel=True),
        _plain_swiglu,
    ),
    OpCase("RoPE", _rotary_inputs, functools.partial(rotary, npu_kernel=True), plain_rotary),
    OpCase(
        "permute",
        functools.partial(_routed, copies=1),
        lambda tokens, routing_map: permute(tokens, _permutation(routing_map)),
        lambda tokens, routing_map: tokens[routing_map.t().nonzero()[:, 1]],
    ),
    OpCase(
        "unpermute",
        functools.partial(_routed, copies=_TOPK),
        lambda rows, routing_map: unpermute(rows, _permutation(routing_map)),
        _plain_unpermute,
    ),
    OpCase("AdamW", _adam_inputs, _adam_step, _plain_adam_step),
)
UNEVEN_UNPERMUTE = OpCase("unpermute, uneven", _partly_routed, _uneven_unpermute, _plain_unpermute)
# What an NPU runs without the flags for its kernels. On other devices that is what CASES run.
PORTABLE_CASES = tuple(
    dataclasses.replace(case, name=f"{case.name}, no flag", fast=functools.partial(case.fast, npu_kernel=False))
    for case in CASES
    if case.name in ("attention, causal", "attention, narrow values", "RMSNorm", "SwiGLU, weighted", "RoPE")
)
