"""Rotary position embedding. Among the first r channels, channel i is rotated together with channel i + r/2."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.norm import RMSNorm


@dataclasses.dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm of each query head, and one of each key head."""

    kernel: RMSNorm
    query_weight: Tensor
    key_weight: Tensor
    eps: float


def split_heads(mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [s, b, groups, a group's queries + key + value, d] into three tensors of [s, b, heads, d]."""
    query, key, value = mixed.split([mixed.shape[3] - 2, 1, 1], dim=3)
    return query.flatten(2, 3), key.squeeze(3), value.squeeze(3)


def neighbours_apart(x: Tensor, width: int) -> Tensor:
    """De-interleaves the first `width` channels (even ones first), so that RoPE rotates adjacent channels together.

    Queries and keys get the same order, so their dot products do not change.
    """
    pairs, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([*pairs.unflatten(-1, (-1, 2)).unbind(-1), rest], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    width = cos.shape[-1]
    low, high = slice(0, width // 2), slice(width // 2, width)
    rotated = x.new_empty(x.shape)
    torch.mul(x[..., :width], cos, out=rotated[..., :width])
    rotated[..., low].addcmul_(x[..., high], sin[..., low], value=-direction)
    rotated[..., high].addcmul_(x[..., low], sin[..., high], value=direction)
    rotated[..., width:] = x[..., width:]
    return rotated


class Rotation(torch.autograd.Function):
    """The gradient is the inverse rotation, so only the tables are saved. `rotate` takes a direction of 1 or -1."""

    @staticmethod
    def forward(ctx: Any, rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.rotate = rotate
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.rotate(grad, *ctx.saved_tensors, -1), None, None


class Rotary:
    name = "torch"

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
        """Rotates x [s, b, heads, d] by tables [s, 1 or b, 1, r] with equal halves, and scales the rotated channels."""
        if scale != 1:
            cos, sin = cos * scale, sin * scale
        return Rotation.apply(_rotate, x, cos.to(x.dtype), sin.to(x.dtype))

    def split_norm_rotate(
        self, mixed: Tensor, norms: HeadNorms | None, cos: Tensor, sin: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The steps between the QKV projection and attention. `mixed` has the layout that `split_heads` takes."""
        query, key, value = split_heads(mixed)
        if norms is not None:
            query = norms.kernel(query, norms.query_weight, norms.eps)
            key = norms.kernel(key, norms.key_weight, norms.eps)
        return self(query, cos, sin, scale), self(key, cos, sin, scale), value


class PlainRotary(Rotary):
    name = "plain"

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
        cos, sin = (cos * scale).to(x.dtype), (sin * scale).to(x.dtype)
        rotated, rest = x.tensor_split([cos.shape[-1]], -1)
        low, high = rotated.tensor_split(2, -1)
        return torch.cat([rotated * cos + torch.cat([-high, low], -1) * sin, rest], -1)
