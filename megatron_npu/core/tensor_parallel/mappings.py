"""Megatron's tensor-parallel mappings. Each pairs one operation for forward with another for backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu.core import parallel_state
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import ConfigError

Move = Callable[[Tensor, Group], Tensor]
AnyGroup = Group | ProcessGroup | None


def _keep(x: Tensor, group: Group) -> Tensor:
    return x


def _sum(x: Tensor, group: Group) -> Tensor:
    # A copy, since a gradient may be shared with another branch of the graph.
    return collectives.all_reduce(x.clone(memory_format=torch.contiguous_format), group, any_dtype=True).wait()


def check_divides(x: Tensor, axis: int, group: Group) -> None:
    if x.shape[axis] % group.size:
        raise ConfigError(
            f"a {'sequence' if axis == 0 else 'width'} of {x.shape[axis]} cannot be split over {group.size} "
            f"tensor-parallel ranks; make it a multiple of {group.size}"
        )


def _split_first(x: Tensor, group: Group) -> Tensor:
    check_divides(x, 0, group)
    return x.chunk(group.size)[group.rank].clone(memory_format=torch.contiguous_format)


def _split_last(x: Tensor, group: Group) -> Tensor:
    check_divides(x, -1, group)
    return x.chunk(group.size, -1)[group.rank].contiguous()


def _gather_first(x: Tensor, group: Group) -> Tensor:
    return collectives.all_gather(x, group).wait()


def _gather_last(x: Tensor, group: Group) -> Tensor:
    return _gather_first(x.unsqueeze(0), group).movedim(0, -2).flatten(-2)


def _sum_and_split_first(x: Tensor, group: Group) -> Tensor:
    check_divides(x, 0, group)
    return collectives.reduce_scatter(x, group, any_dtype=True).wait()


def _own_rows(x: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
    return x.split(list(sizes))[group.rank].clone(memory_format=torch.contiguous_format)


def gather_rows(x: Tensor, group: Group, sizes: Sequence[int], what: str = "an all-to-all") -> Tensor:
    """An all-gather, without autograd, in which rank r has `sizes[r]` rows."""
    return collectives.all_to_all(torch.cat([x] * group.size), [len(x)] * group.size, sizes, group, what).wait()


def reduce_scatter_rows(x: Tensor, group: Group, sizes: Sequence[int], what: str = "an all-to-all") -> Tensor:
    parts = collectives.all_to_all(x, sizes, [sizes[group.rank]] * group.size, group, what).wait()
    return parts.unflatten(0, (group.size, sizes[group.rank])).sum(0)


def _sequence_moves(sizes: Sequence[int] | None) -> Sequence[Move]:
    """All-gather, reduce-scatter and split along the first axis, for equal shards or for the given `sizes`."""
    if sizes is None:
        return _gather_first, _sum_and_split_first, _split_first
    rows = [int(size) for size in sizes]
    return [functools.partial(move, sizes=rows) for move in (gather_rows, reduce_scatter_rows, _own_rows)]


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward: Move, backward: Move) -> Tensor:
        ctx.group, ctx.move = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.move(grad, ctx.group), None, None, None


def _map(x: Tensor, group: AnyGroup, forward: Move, backward: Move) -> Tensor:
    group = parallel_state.get_group("tp") if group is None else Group.of(group)
    return x if group.size == 1 else _Mapping.apply(x, group, forward, backward)


def copy_to_tensor_model_parallel_region(input_: Tensor, group: AnyGroup = None) -> Tensor:
    return _map(input_, group, _keep, _sum)


def reduce_from_tensor_model_parallel_region(input_: Tensor, group: AnyGroup = None) -> Tensor:
    return _map(input_, group, _sum, _keep)


def scatter_to_tensor_model_parallel_region(input_: Tensor, group: AnyGroup = None) -> Tensor:
    return _map(input_, group, _split_last, _gather_last)


def gather_from_tensor_model_parallel_region(input_: Tensor, group: AnyGroup = None) -> Tensor:
    return _map(input_, group, _gather_last, _split_last)


def scatter_to_sequence_parallel_region(input_: Tensor, group: AnyGroup = None) -> Tensor:
    return _map(input_, group, _split_first, _gather_first)


def gather_from_sequence_parallel_region(
    input_: Tensor,
    tensor_parallel_output_grad: bool = True,
    group: AnyGroup = None,
    output_split_sizes: Sequence[int] | None = None,
    use_global_buffer: bool = False,
) -> Tensor:
    """`tensor_parallel_output_grad` says that each rank goes on to compute only part of the gradient."""
    gather, sum_and_split, split = _sequence_moves(output_split_sizes)
    return _map(input_, group, gather, sum_and_split if tensor_parallel_output_grad else split)


def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor,
    group: AnyGroup = None,
    input_split_sizes: Sequence[int] | None = None,
    use_global_buffer: bool = False,
) -> Tensor:
    gather, sum_and_split, _ = _sequence_moves(input_split_sizes)
    return _map(input_, group, sum_and_split, gather)
