"""The L2 norm of all gradients, and the factor that clips them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_npu.core.runtime import collectives

_ROW = 4096


def global_norm(pieces: Iterable[Tensor], device: torch.device) -> float:
    """Over the flat pieces of all ranks, which together must hold each gradient element once."""
    norms = [torch.zeros(1, device=device)]
    for piece in pieces:
        # Row by row: one fp32 accumulator over millions of elements would lose the fourth digit.
        body, tail = piece.tensor_split([len(piece) - len(piece) % _ROW])
        rows = body.view(-1, _ROW), tail.view(1, -1)
        norms += [torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in rows]
    squares = torch.cat(norms).square().sum(0, keepdim=True)
    return collectives.all_reduce(squares, collectives.world(), what="the gradient norm").wait().item() ** 0.5


def clip_factor(norm: float, max_norm: float) -> float:
    return min(max_norm / (norm + 1e-6), 1.0) if max_norm > 0 else 1.0
