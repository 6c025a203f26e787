"""Parameters that are reduced alike, laid end to end, so that one kernel or collective serves many."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core import collectives
from megatron_npu.core.collectives import Group, Pending

_ALIGNMENT = 64  # elements; matmul kernels want aligned addresses


@dataclasses.dataclass(eq=False)
class Bucket:
    """A stretch of a gradient buffer that one collective reduces."""

    params: list[Parameter]
    grads: Tensor
    group: Group

    def start_reduction(self, scale: float) -> Pending:
        if scale != 1:
            self.grads.mul_(scale)
        return collectives.all_reduce(self.grads, self.group, what="a bucket of gradients")


class FlatBuffer:
    """Moves the parameters into `weights`, and gives each a `main_grad` in `grads`. Gaps between them stay zero."""

    def __init__(self, params: Sequence[Parameter], grad_dtype: torch.dtype, group: Group) -> None:
        self.group, size = group, 0
        self.ranges: dict[Parameter, slice] = {}
        for param in params:
            self.ranges[param] = slice(size, size := size + -(-param.numel() // _ALIGNMENT) * _ALIGNMENT)
        self.weights = params[0].new_empty(size)  # empty, so that a CPU commits it only as the old memory goes
        for param in params:
            self.weights[self.ranges[param]][param.numel() :].zero_()
            param.data = self.view(self.weights, param).copy_(param.detach())
        self.grads = self.weights.new_zeros(size, dtype=grad_dtype)
        for param in params:
            param.main_grad = self.view(self.grads, param)  # type: ignore[attr-defined]

    def view(self, flat: Tensor, param: Parameter) -> Tensor:
        """A parameter's part of any tensor laid out like this buffer."""
        return flat[self.ranges[param]][: param.numel()].view(param.shape)

    def buckets(self, least_size: int | None) -> Iterator[Bucket]:
        params, start = [], 0
        for param, span in self.ranges.items():
            params.append(param)
            if span.stop == len(self.grads) or (least_size is not None and span.stop - start >= least_size):
                yield Bucket(params, self.grads[start : span.stop], self.group)
                params, start = [], span.stop
