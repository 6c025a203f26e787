"""Dtypes that ops compute in. An NPU is slow on some: docs/ascend.md has the table."""

import functools

import torch
from torch import Tensor


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which to accumulate this tensor's values: fp32, or float64 for float64."""
    return torch.promote_types(tensor.dtype, torch.float32)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(sum_dtype(tensor))


def scale_(tensor: Tensor, factor: Tensor) -> Tensor:
    """tensor *= factor. The factor is cast first, as an NPU takes three kernels to multiply mixed dtypes in place."""
    if tensor.dtype == torch.float16 != factor.dtype:  # the factor may lie outside fp16's range, and its root does not
        root = factor.abs().sqrt_()
        return tensor.mul_((root * factor.sign()).half()).mul_(root.half())
    return tensor.mul_(factor.to(tensor.dtype))


def sorting_order(keys: Tensor, bound: int) -> Tensor:
    """The stable argsort of whole numbers [n] from 0 to `bound`. An NPU sorts only floats on its vector cores."""
    if len(keys) == 1:
        return torch.zeros_like(keys, dtype=torch.int64)
    return (keys.float() if bound <= 2**24 else keys).argsort(stable=True)


@functools.lru_cache(maxsize=32)
def constant(shape: tuple[int, ...], value: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    """A cached constant tensor, for a kernel argument that never changes. Do not write to it."""
    with torch.inference_mode(False):
        return torch.full(shape, value, dtype=dtype, device=place)
