"""MXFP4, in which GPT-OSS's experts are published: runs of 32 four-bit numbers that share a power of two.

A stack of matrices [..., in, out] is stored as `NAME_blocks` [..., out, in / 32, 16] and `NAME_scales`
[..., out, in / 32], both of bytes. A byte of a block holds two numbers, the earlier one in its low half.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"
_RUN, _EXPONENT_BIAS = 32, 127
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign

Shape, Region = tuple[int, ...], tuple[slice, ...]


def is_mxfp4(quantization_config: Any) -> bool:
    return isinstance(quantization_config, dict) and quantization_config.get("quant_method") == "mxfp4"


def decoded_shape(blocks: Shape, scales: Shape | None) -> Shape | None:
    """None if the two shapes do not belong together."""
    if len(blocks) < 3 or blocks[-1] != _RUN // 2 or blocks[:-1] != scales:
        return None
    return *blocks[:-3], blocks[-2] * _RUN, blocks[-3]


def read_region(read: Callable[[str, Region], Tensor], shape: Shape, region: Region, dtype: torch.dtype) -> Tensor:
    """Decodes only the runs that the region touches. `read` takes BLOCKS or SCALES, and a region of that tensor."""
    parts = (*region, *[slice(None)] * (len(shape) - len(region)))
    *stack, inputs, outputs = (slice(*part.indices(size)[:2]) for part, size in zip(parts, shape, strict=True))
    first, end = inputs.start // _RUN, -(-inputs.stop // _RUN)
    stored = (*stack, outputs, slice(first, end))
    blocks, scales = read(BLOCKS, (*stored, slice(None))), read(SCALES, stored)

    numbers = torch.tensor([*_MAGNITUDES, *(-x for x in _MAGNITUDES)], dtype=torch.float32, device=blocks.device)
    pair_of_byte = torch.cartesian_prod(numbers, numbers).flip(1)
    values = torch.empty(*scales.shape, _RUN, dtype=dtype, device=blocks.device)
    # A matrix at a time, since the copies in between are 12 times as large as its blocks.
    by_matrix = (x[None].flatten(0, len(stack)) for x in (values, blocks, scales))
    for matrix, its_blocks, its_scales in zip(*by_matrix, strict=True):
        unscaled = pair_of_byte.index_select(0, its_blocks.flatten().int()).view(matrix.shape)
        matrix.copy_(unscaled.mul_(torch.exp2(its_scales.double() - _EXPONENT_BIAS).float().unsqueeze(-1)))
    return values.flatten(-2)[..., inputs.start - first * _RUN : inputs.stop - first * _RUN].mT
