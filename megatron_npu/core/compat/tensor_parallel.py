"""Megatron's functions for users' own tensor-parallel layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.compat.utils import divide
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.errors import ConfigError

_MOST_AXES = 8


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    grad_output_buffer: None = None,
    wgrad_deferral_limit: int | None = 0,
    async_grad_allreduce: bool | None = None,
) -> Tensor:
    """A column-parallel product. `allreduce_dgrad` sums the input's gradient over TP; `sequence_parallel` gathers the
    input first, and reduces and scatters its gradient."""
    if grad_output_buffer is not None:
        raise ConfigError("deferred weight gradients are not supported; pass no grad_output_buffer")
    group = parallel_state.get_group("tp") if allreduce_dgrad or sequence_parallel else collectives.ALONE
    products, fused = choose_kernels(level=0).dense, gradient_accumulation_fusion
    output = linear(input, weight, products, fused=fused, group=group, sequence_parallel=sequence_parallel)
    return output if bias is None else output + bias


def linear_with_frozen_weight(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    grad_output_buffer: None = None,
    wgrad_deferral_limit: int | None = None,
    async_grad_allreduce: bool | None = None,
) -> Tensor:
    """The same with no gradient for the weight, so the input is not kept for backward."""
    return linear_with_grad_accumulation_and_async_allreduce(
        input, weight.detach(), bias, False, allreduce_dgrad, sequence_parallel, grad_output_buffer
    )


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    return getattr(param, "tensor_model_parallel", False) or parallel_state.get_tensor_model_parallel_rank() == 0


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, default in {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}.items():
        setattr(tensor, name, getattr(tensor, name, default))


def copy_tensor_model_parallel_attributes(destination_tensor: Any, source_tensor: Any) -> None:
    for name in ("tensor_model_parallel", "partition_dim", "partition_stride"):
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    parts = tensor.split(divide(tensor.shape[-1], num_partitions), -1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else parts


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """The first tensor-parallel rank's tensors, on every rank's device. The others need no `data`."""
    group, place = parallel_state.get_group("tp"), device.current_device()
    given = [(data or {}).get(key) for key in keys] if group.rank == 0 else []
    # A row holds the number of axes and then the sizes. -1 tells every rank of a tensor that cannot be sent.
    rows = torch.full((len(keys), 1 + _MOST_AXES), -1)
    for row, tensor in zip(rows, given, strict=False):
        if tensor is not None and tensor.dtype == datatype and tensor.dim() <= _MOST_AXES:
            row[: 1 + tensor.dim()] = torch.tensor([tensor.dim(), *tensor.shape])
    table = collectives.broadcast(rows.to(place), group, "the shapes of a batch").wait().tolist()
    if wrong := [key for key, row in zip(keys, table, strict=True) if row[0] < 0]:
        raise ConfigError(f"broadcast_data needs {', '.join(wrong)} as {datatype} on the first tensor-parallel rank")
    shapes = [torch.Size(row[1 : 1 + row[0]]) for row in table]
    if group.rank == 0:
        flat = torch.cat([tensor.reshape(-1).to(place) for tensor in given if tensor is not None])
    else:
        flat = torch.empty(sum(shape.numel() for shape in shapes), dtype=datatype, device=place)
    parts = collectives.broadcast(flat, group, "a batch").wait().split([shape.numel() for shape in shapes])
    return {key: part.view(shape) for key, part, shape in zip(keys, parts, shapes, strict=True)}
