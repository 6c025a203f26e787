"""The norm of gradients that live on several meshes."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megatron_npu.core import device
from megatron_npu.core.fsdp2.tensors import local
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import ConfigError, DivergenceError

_ROW = 4096


def _shards(grad: Tensor) -> int:
    if not isinstance(grad, DTensor):
        return 1
    return math.prod(grad.device_mesh.size(axis) for axis, cut in enumerate(grad.placements) if not cut.is_replicate())


def _norms(part: Tensor, order: float) -> Tensor:
    """Partial norms. A CPU sums by rows, as one fp32 accumulator over millions of elements loses the fourth digit."""
    rows = part.reshape(-1, math.gcd(part.numel(), _ROW) if part.is_cpu else part.numel())
    return torch.linalg.vector_norm(rows, order, dim=1, dtype=torch.promote_types(part.dtype, torch.float32)).float()


@torch.no_grad()
def clip_grad_norm(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients by one factor, and return their norm before that. All ranks call it; no host sync."""
    if not (order := float(norm_type)) > 0 or not max_norm > 0:
        raise ConfigError(f"max_norm is {max_norm} and norm_type {norm_type}; both must be above 0 (inf never clips)")
    world, place = collectives.world(), device.current_device()
    grads = [p.grad for p in model.parameters() if p.grad is not None and local(p.grad).numel()]
    by_shards: dict[int, list[Tensor]] = {}
    for grad in grads:
        by_shards.setdefault(_shards(grad), []).append(_norms(local(grad), order).to(place))
    total = torch.zeros(1, dtype=torch.float32, device=place)
    for shards, norms in by_shards.items():
        if order == math.inf:  # a maximum over ranks may drop a NaN
            total = total.maximum(torch.cat(norms).max().nan_to_num(math.inf, math.inf))
        else:  # each element is on world / shards ranks
            total += torch.cat(norms).pow(order).sum() * (shards / world.size)
    op = dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM
    total = collectives.all_reduce(total, world, op, "the gradient norm").wait()[0]
    norm = total if order == math.inf else total ** (1 / order)
    if error_if_nonfinite and not norm.isfinite():
        raise _NonFiniteNorm(f"the gradient norm is {float(norm)}; skip this step, or lower the learning rate")
    if max_norm != math.inf:
        factor, parts = (max_norm / (norm + 1e-6)).clamp(max=1), [local(grad) for grad in grads]
        if parts and foreach is not False and all(part.device == place for part in parts):
            torch._foreach_mul_(parts, factor)
        else:
            for part in parts:
                part.mul_(factor.to(part.device))
    return norm


class _NonFiniteNorm(DivergenceError, RuntimeError):
    """Callers of torch's `clip_grad_norm_` catch RuntimeError."""
