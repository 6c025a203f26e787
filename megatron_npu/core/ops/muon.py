"""Muon's arithmetic: the momentum and the step over lists of tensors, and Newton-Schulz iterations over a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_npu.core.ops.matmul import widen_if_slow

Polynomial = tuple[float, float, float]  # a, b and c of X = aX + (bA + cAA)X, where A = XX'

_POLYNOMIALS: dict[str, list[Polynomial]] = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
_LEAST_NORM = 1e-7


def polynomials_of(kind: str, steps: int) -> list[Polynomial]:
    """The coefficients of each of `steps` iterations.

    A partial repeat of the sequence would undo the whole one before it, so leftover steps repeat the last polynomial.
    """
    sequence = _POLYNOMIALS[kind]
    whole, rest = divmod(steps, len(sequence))
    return sequence * whole + sequence[-1:] * rest if whole else sequence[:rest]


def orthogonalized(matrices: Tensor, polynomials: Sequence[Polynomial], scale: float) -> Tensor:
    """[n, rows, columns] with all singular values brought near `scale`, in three batched products an iteration."""
    dtype, is_tall = matrices.dtype, matrices.shape[1] > matrices.shape[2]

    def product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
        return torch.baddbmm(*map(widen_if_slow, (base, left, right)), beta=beta, alpha=alpha).to(dtype)

    # Row by row: one fp32 accumulator over millions of elements would lose the fourth digit.
    rows = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = matrices / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=_LEAST_NORM).to(dtype)
    x = x.mT if is_tall else x
    for number, (a, b, c) in enumerate(polynomials, 1):
        gram = torch.bmm(widen_if_slow(x), widen_if_slow(x).mT).to(dtype)
        factor = scale if number == len(polynomials) else 1.0
        x = product(x, product(gram, gram, gram, b, c), x, a * factor, factor)
    return x.mT if is_tall else x


def iteration_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return 2 * short**2 * (2 * long + short)


def advance_momenta_(
    momenta: list[Tensor], grads: list[Tensor], *, decay: float, nesterov: bool, grad_factor: float
) -> None:
    """Scales the gradients by `grad_factor`, and overwrites them with the direction to orthogonalise."""
    wide, weight = [grad.float() for grad in grads], (1 - decay) * grad_factor
    torch._foreach_mul_(momenta, decay)
    torch._foreach_add_(momenta, wide, alpha=weight)
    if nesterov:
        torch._foreach_mul_(wide, weight)
        torch._foreach_add_(wide, momenta, alpha=decay)
    for grad, direction in zip(grads, wide if nesterov else momenta, strict=True):
        if direction is not grad:
            grad.copy_(direction)


def descend_(params: list[Tensor], directions: list[Tensor], *, lr: float, weight_decay: float) -> None:
    if weight_decay:
        torch._foreach_mul_(params, 1 - lr * weight_decay)
    torch._foreach_add_(params, [direction.float() for direction in directions], alpha=-lr)
