"""A rank's shards of the weights, and the norms and counts over all ranks' shards. All ranks make each call."""

import dataclasses
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.optimizer.clip_grads import global_norm
from megatron_npu.core.runtime import collectives


@dataclasses.dataclass(frozen=True)
class HeldWeight:
    """This rank's part of a weight."""

    name: str
    place: Hashable  # in the whole weight; replicas have the same name and place
    parts: Sequence[Tensor]
    is_first_replica: bool
    grad: Tensor | None  # the share of the gradient that this rank counts; None if the weight is frozen


def place_of(region: Hashable, param: Tensor, tp_rank: int) -> Hashable:
    """The `place` of a HeldWeight. Give a `tp_rank` of 0 if the gradient is summed over the tensor-parallel ranks.

    Otherwise each of those ranks computes its own gradient. An accelerator's kernels may add in any order, so healthy
    copies drift apart there, and do not count as replicas.
    """
    return region, tp_rank if param.requires_grad and device.is_accelerator() else 0


def weight_norm(weights: Sequence[HeldWeight]) -> float:
    own = (part.reshape(-1) for weight in weights if weight.is_first_replica for part in weight.parts)
    return global_norm(own, device.current_device())


def zeros_in_gradient(weights: Sequence[HeldWeight]) -> int:
    """Computed from the count of non-zero elements, so that padding does not count."""
    zeros = torch.zeros(1, dtype=torch.int64, device=device.current_device())
    for weight in weights:
        if weight.grad is not None:
            zeros += weight.is_first_replica * sum(map(torch.numel, weight.parts)) - weight.grad.count_nonzero()
    return int(collectives.all_reduce(zeros, collectives.world(), what="the zeros in the gradient").wait())
