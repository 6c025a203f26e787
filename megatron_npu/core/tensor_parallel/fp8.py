"""Gives linear layers and experts their MXFP8 products, if their config asks for those."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from megatron_npu.core.ops.kernels import Kernels
from megatron_npu.core.ops.mxfp8 import BLOCK, FORMATS, MXDenseProducts, MXGroupedProducts, cut_block_problems
from megatron_npu.core.ops.weight_copies import reusing_quantized_weights as reusing_quantized_weights
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import raise_config_problems


def linear_kernels(config: Any, is_expert: bool = False) -> Kernels:
    """The kernels of a linear layer or expert. The router and output layer use the plain `config.kernels()`."""
    plain, fp8 = config.kernels(), getattr(config, "fp8", None)  # a bare ModelParallelConfig has no such field
    if not fp8 or (is_expert and not config.use_gmm_fp8):
        return plain
    kernels = plain.in_mxfp8(FORMATS[fp8.upper()])
    options = {"quantizes_weight_grad": config.fp8_wgrad, "reuses_weights": not config.fp8_requantize_weights}
    dense = dataclasses.replace(kernels.dense, unquantized=plain.dense, **options)
    return dataclasses.replace(kernels, dense=dense, grouped=dataclasses.replace(kernels.grouped, **options))


def is_quantized(products: object) -> bool:
    return isinstance(products, MXDenseProducts | MXGroupedProducts)


def require_whole_blocks(products: object, what: str, width: int, group: Group) -> None:
    if is_quantized(products):
        raise_config_problems(cut_block_problems(what, width, group.size))


def quantized_layers(module: Module) -> Iterator[Any]:
    """The linear layers and grouped experts in `module` whose matmuls are in MXFP8."""
    return (layer for layer in module.modules() if is_quantized(getattr(layer, "products", None)))


def keep_unquantized(module: Module) -> None:
    """Turns MXFP8 off for all linear layers and experts in `module`."""
    for layer in quantized_layers(module):
        layer.products = layer.products.plain()


def bytes_of_copies(module: Module) -> int:
    """On an Ascend 950, a weight has one copy for the forward product and one for the input's gradient."""
    layers = (layer for layer in quantized_layers(module) if layer.products.reuses_weights)
    elements = sum(weight.numel() for layer in layers for weight in layer.parameters(False) if weight.dim() > 1)
    return 2 * (elements + math.ceil(elements / BLOCK))
