"""The gated delta rule, in chunks. docs/blocks/deltanet.md has the formulas.

Ascend has no training kernel for it, so it is built from batched matmuls and elementwise ops in fp32. A span is a range
of chunks that are computed together. Only the state passes through them in a loop, with one launch for each chunk.
Backward recomputes a span from its inputs and its first state, which are all that is saved.
"""

import functools
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.numerics import at_least_fp32, sum_dtype
from megatron_npu.core.ops.recomputed import recomputed

SPAN_ELEMENTS = 2**26  # bounds the working memory, in units of `chunk_elements`
_CPU_SPAN_ELEMENTS = 2**20  # a CPU gains more from its cache than from few launches
_LENGTH_EPSILON = 1e-6
_FORGET = -1e4  # the logarithm of a decay that is exactly 0


def chunk_elements(chunk: int, key_size: int, value_size: int) -> int:
    """The elements in one matrix of each shape that a head needs for a chunk."""
    return chunk * chunk + (chunk + key_size) * (key_size + value_size)


@functools.lru_cache(maxsize=16)
def _corners(size: int, dtype: torch.dtype, place: torch.device) -> tuple[Tensor, ...]:
    """For diagonal blocks of 2, 4, 8 and so on, a matrix with ones in the lower left quarter of each."""
    with torch.inference_mode(False):
        halves = (torch.arange(size) >> level for level in range(max((size - 1).bit_length(), 1)))
        return tuple(((half[:, None] == half + 1) & (half % 2 == 0)).to(place, dtype) for half in halves)


class _UnitLowerInverse(torch.autograd.Function):
    """The inverse of the identity plus what lies below a matrix's diagonal.

    Each round joins the inverses of two diagonal blocks. A power series would take as many products, but its terms
    reach 1e17 when the keys of a chunk are alike.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        size = matrix.shape[-1]
        flat, (first, *later) = matrix.flatten(0, -3), _corners(size, matrix.dtype, matrix.device)
        inverse = torch.eye(size, dtype=matrix.dtype, device=matrix.device) - flat * first
        for corners in later:
            inverse = torch.baddbmm(inverse, torch.bmm(inverse, flat * corners), inverse, alpha=-1)
        ctx.save_for_backward(inverse := inverse.view(matrix.shape))
        return inverse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        transposed = ctx.saved_tensors[0].mT
        return (transposed @ grad @ transposed).tril_(-1).neg_()


class _States(torch.autograd.Function):
    """Returns the first state and all later ones: state[i + 1] = factors[i] @ state[i] + terms[i]."""

    @staticmethod
    def forward(ctx: Any, factors: Tensor, terms: Tensor, first: Tensor) -> Tensor:
        states = torch.cat([first[None], terms])
        steps = states.unbind()
        for factor, before, after in zip(factors, steps, steps[1:], strict=False):
            after.baddbmm_(factor, before)
        ctx.save_for_backward(factors, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factors, states = ctx.saved_tensors
        grads = grad.clone(memory_format=torch.contiguous_format)
        steps = grads.unbind()
        for factor, before, after in reversed(list(zip(factors.mT, steps, steps[1:], strict=False))):
            before.baddbmm_(factor, after)
        return grads[1:] @ states[:-1].mT, grads[1:], grads[0].clone()


def _by_chunk(x: Tensor, chunk: int) -> Tensor:
    """[s, b, groups, heads, d] -> [chunks, b x groups, heads, chunk, d]. Tokens of zeros leave the state alone."""
    if missing := -len(x) % chunk:
        x = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
    return at_least_fp32(rearrange(x, "(n c) b g h d -> n (b g) h c d", c=chunk)).contiguous()


def _unit(x: Tensor, scale: float = 1.0) -> Tensor:
    return x * ((x.square().sum(-1, keepdim=True) + _LENGTH_EPSILON).rsqrt() * scale)


def _span(chunk: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    query, _, value, _, _, first = inputs
    length, rows, _, _, size = query.shape
    q, k, v, g, beta = (_by_chunk(x, chunk) for x in inputs[:-1])
    q, k = _unit(q, size**-0.5), _unit(k)
    # Each pair of tokens sums its own g. The difference of two running sums would lose a weak decay after a strong one.
    decay = g.expand(*g.shape[:-1], chunk).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = g.cumsum(-2).exp(), decay[..., -1:, :]
    solve = _UnitLowerInverse.apply(beta * decay * (k @ k.mT)) * beta.mT
    # With the state S at its start, a chunk writes the values `fresh - reads @ S`, under the keys in `carried`.
    fresh, reads, carried = solve @ v, (solve * from_start.mT) @ k, k.mT * to_end
    factors = from_start[..., -1:, :] * torch.eye(size, dtype=k.dtype, device=k.device) - carried @ reads
    states = _States.apply(factors.flatten(1, 2), (carried @ fresh).flatten(1, 2), first.flatten(0, 2))
    starts = states[:-1].unflatten(1, v.shape[1:3])
    output = (q * from_start) @ starts + (decay * (q @ k.mT)) @ (fresh - reads @ starts)
    output = rearrange(output.to(value.dtype), "n (b g) h c d -> (n c) b g h d", b=rows)
    return output[:length].contiguous(), states[-1].view(first.shape).clone()


def _one_token(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """One step of generation. The chunked version would multiply the state by a square matrix."""
    _, _, value, _, _, first = inputs
    q, k, v, g, beta = (_by_chunk(x, 1)[0] for x in inputs[:-1])
    q, k = _unit(q, q.shape[-1] ** -0.5), _unit(k)
    state = first.flatten(0, 1) * g.exp()
    state = torch.addcmul(state, k.mT, beta * (v - k @ state))
    return (q @ state).reshape(value.shape).to(value.dtype), state.reshape(first.shape)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    restarts: Tensor | None = None,
    state: Tensor | None = None,
    chunk: int = 64,
) -> tuple[Tensor, Tensor]:
    """The outputs, which are shaped as the values are, and the last state [b, groups, heads, dk, dv].

    Values are [s, b, groups, heads, dv], and `log_decay` and `beta` are [s, b, groups, heads, 1]. The heads of a group
    share their query and key, [s, b, groups, dk], which are scaled to unit length here. `restarts` [s, b] is True at
    the first token of a document, which meets a state of zeros. `state` is the one before the first token.
    """
    (length, rows, groups, heads, value_size), key_size = value.shape, key.shape[-1]
    if state is None:
        state = value.new_zeros(rows, groups, heads, key_size, value_size, dtype=sum_dtype(value))
    if restarts is not None:
        log_decay = log_decay.masked_fill(restarts[..., None, None, None], _FORGET)
    inputs = query.unsqueeze(3), key.unsqueeze(3), value, log_decay, beta
    if length == 1:
        output, state = recomputed(_one_token, *inputs, state)
        return output, state
    chunk, budget = min(chunk, length), _CPU_SPAN_ELEMENTS if value.is_cpu else SPAN_ELEMENTS
    elements = rows * groups * heads * chunk_elements(chunk, key_size, value_size)
    span, outputs = chunk * max(budget // elements, 1), []
    for parts in zip(*(x.split(span) for x in inputs), strict=True):
        output, state = recomputed(functools.partial(_span, chunk), *parts, state)
        outputs.append(output)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0], state
