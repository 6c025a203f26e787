"""Parameters that are reduced alike, laid end to end, so that one kernel or collective serves many."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group, Pending

ALIGNMENT = 64  # elements; matmul kernels want aligned addresses


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def staggered_zeros(like: Tensor, dtype: torch.dtype, slot: int) -> Tensor:
    """Zeros at an offset that depends on `slot`. Equally aligned host buffers would conflict in the CPU's cache."""
    shift = 3 * ALIGNMENT * slot if like.is_cpu and len(like) >= 2**20 else 0
    return like.new_zeros(shift + len(like), dtype=dtype)[shift:]


@dataclasses.dataclass(eq=False)
class Bucket:
    """A range of a buffer that one collective serves. If it is sharded, each rank of `group` owns an equal part."""

    starts: dict[Parameter, int]
    weights: Tensor
    grads: Tensor
    group: Group
    is_sharded: bool

    @property
    def owned(self) -> slice:
        """Where the gradients are complete after the reduction, and which weights this rank updates."""
        rank, size = (self.group.rank, len(self.grads) // self.group.size) if self.is_sharded else (0, len(self.grads))
        return slice(rank * size, (rank + 1) * size)

    def owned_span(self, param: Parameter, length: int | None = None) -> slice:
        """Where, within the owned part, the parameter lies. It may be empty."""
        owned, start = self.owned, self.starts[param]
        ends = start, start + (param.numel() if length is None else length)
        return slice(*(min(max(end, owned.start), owned.stop) - owned.start for end in ends))

    def start_reduction(self, scale: float) -> Pending:
        if scale != 1:
            self.grads.mul_(scale)
        what = "a bucket of gradients"
        if self.is_sharded:
            return collectives.reduce_scatter(self.grads, self.group, what, out=self.grads[self.owned], any_dtype=True)
        return collectives.all_reduce(self.grads, self.group, what=what, any_dtype=True)

    def start_gather(self) -> Pending:
        what = "a bucket of updated weights"
        return collectives.all_gather(self.weights[self.owned], self.group, what, out=self.weights)


class FlatBuffer:
    """Moves the parameters into `weights`, and gives each a `main_grad` in `grads`. Gaps between them stay zero."""

    def __init__(
        self,
        params: Sequence[Parameter],
        grad_dtype: torch.dtype,
        group: Group,
        bucket_size: int | None = None,
        is_sharded: bool = False,
    ) -> None:
        self.group = group
        layouts: list[dict[Parameter, int]] = []
        sizes: list[int] = []
        for param in params:
            if not sizes or (bucket_size is not None and sizes[-1] >= bucket_size):
                layouts.append({})
                sizes.append(0)
            layouts[-1][param] = sizes[-1]
            sizes[-1] += round_up(param.numel())
        is_sharded = is_sharded and group.size > 1
        sizes = [round_up(size, ALIGNMENT * (group.size if is_sharded else 1)) for size in sizes]

        self.weights = params[0].new_empty(sum(sizes))  # empty, so that a CPU commits it only as the old memory goes
        for starts, weights in zip(layouts, self.weights.split(sizes), strict=True):
            for (param, start), stop in zip(starts.items(), [*starts.values(), len(weights)][1:], strict=True):
                weights[start + param.numel() : stop].zero_()
                param.data = _view(weights, start, param).copy_(param.detach())
        self.grads = staggered_zeros(self.weights, grad_dtype, slot=1)
        parts = zip(layouts, self.weights.split(sizes), self.grads.split(sizes), strict=True)
        self.buckets = [Bucket(*part, group, is_sharded) for part in parts]
        for bucket in self.buckets:
            for param, start in bucket.starts.items():
                param.main_grad = _view(bucket.grads, start, param)  # type: ignore[attr-defined]


def _view(flat: Tensor, start: int, param: Parameter) -> Tensor:
    return flat[start : start + param.numel()].view(param.shape)
