"""Computes the products of a model's linear layers and experts in MXFP8. The weights themselves stay as they are."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from megatron_npu.core import device
from megatron_npu.core.fsdp2.config import QuantizeConfig
from megatron_npu.core.fsdp2.experts import ParallelExperts, RoutedExperts
from megatron_npu.core.fsdp2.patterns import is_within, matching_modules
from megatron_npu.core.fsdp2.structure import layers_of, replace_module
from megatron_npu.core.fsdp2.tensor_parallel import SplitLinear
from megatron_npu.core.ops.mxfp8 import BLOCK, FORMATS, Formats, MXGroupedProducts, is_emulated, mx_matmul
from megatron_npu.errors import ConfigError, raise_config_problems

LINEARS, EXPERTS = "quantize.linear.mx", "quantize.moe.mx"
_CONVERTED: dict[str, type[nn.Module]] = {LINEARS: nn.Linear, EXPERTS: RoutedExperts}


class _Product(torch.autograd.Function):
    """Each of the three products quantises its factors anew, along the axis that it sums over."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, formats: Formats) -> Tensor:
        ctx.formats = formats
        ctx.save_for_backward(rows, weight)
        return mx_matmul(rows, weight.t(), formats.forward, formats.forward, rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows, weight), kinds = ctx.saved_tensors, (ctx.formats.gradient, ctx.formats.forward)
        grad_rows = mx_matmul(grad, weight, *kinds, rows.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = mx_matmul(grad.t(), rows, *kinds, weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_rows, grad_weight, None


def mx_linear(input: Tensor, weight: Tensor, bias: Tensor | None, formats: Formats) -> Tensor:
    output = _Product.apply(input.reshape(-1, weight.shape[1]), weight, formats).view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


class MXLinear(nn.Linear):
    """It shares the parameters of the layer that it replaces."""

    def __init__(self, plain: nn.Linear, formats: Formats) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias, self.formats = plain.weight, plain.bias, formats
        self.train(plain.training)

    def forward(self, input: Tensor) -> Tensor:
        return mx_linear(input, self.weight, self.bias, self.formats)


def _format_name(plan: QuantizeConfig) -> str:
    return str(plan.quant_format or "E4M3").upper()


def quantization_problems(plan: QuantizeConfig) -> Iterator[str]:
    """What is wrong with a plan, whatever the model."""
    if str(plan.quant_recipe).lower() != "mxfp8":
        yield f"quant_recipe is {plan.quant_recipe!r}, which is not supported; use mxfp8, or none"
    if (name := _format_name(plan)) not in FORMATS:
        why = ", for which no block rule is published" if name == "HIF8" else ""
        yield f"quant_format is {plan.quant_format!r}{why}; use one of {', '.join(FORMATS)}"
    if plan.block_size != BLOCK:
        yield f"the quantisation's block size is {plan.block_size}; MXFP8 has only {BLOCK}"
    if unknown := [converter for converter in plan.converters or () if converter not in _CONVERTED]:
        yield f"converters has {unknown[0]!r}; use {LINEARS}, {EXPERTS} or both"
    if plan.extra_args:
        yield f"extra_args has {', '.join(map(str, plan.extra_args))}, and MXFP8 takes none; leave it empty"


def _chosen(model: nn.Module, plan: QuantizeConfig) -> dict[str, nn.Module]:
    """The linears and experts that the plan covers."""
    patterns, converters = plan.quant_apply_modules, plan.converters or _CONVERTED
    inside = matching_modules(model, patterns, "quant_apply_modules") if patterns else layers_of(model) or {"": model}
    outside = matching_modules(model, plan.quant_ignored_modules or (), "quant_ignored_modules")
    kinds = tuple(_CONVERTED[name] for name in converters)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, kinds)
        and any(is_within(name, outer) for outer in inside)
        and not any(is_within(name, outer) for outer in outside)
    }


def _module_problems(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    for name, module in modules.items():
        if isinstance(module, SplitLinear):
            if (share := module.weight.shape[module.axis] // module.group.size) % BLOCK:
                yield (
                    f"tensor parallelism leaves each rank {share} features of {name}, which would cut the blocks of "
                    f"{BLOCK} and so change the result; lower its size, or list the layer in quant_ignored_modules"
                )
        elif type(module) is not nn.Linear and not isinstance(module, ParallelExperts):
            yield (
                f"{name} is a {type(module).__name__}, and only plain linears, and experts without biases or a "
                "dispatcher of your own, can be quantised; list it in quant_ignored_modules"
            )


def apply_quantization(model: nn.Module, plan: QuantizeConfig) -> str:
    """Returns a line for the log, which says what is quantised and whether the arithmetic is emulated."""
    raise_config_problems(quantization_problems(plan))
    modules, formats = _chosen(model, plan), FORMATS[_format_name(plan)]
    if not modules:
        raise ConfigError("the plan covers no linear layer and no experts; check quant_apply_modules and converters")
    raise_config_problems(list(_module_problems(modules))[:8])
    for name, module in modules.items():
        if isinstance(module, ParallelExperts):
            module.products = MXGroupedProducts(formats)
        elif isinstance(module, SplitLinear):
            module.product = functools.partial(mx_linear, formats=formats)
        elif isinstance(module, nn.Linear):
            replace_module(model, name, MXLinear(module, formats))
    linears = sum(isinstance(module, nn.Linear) for module in modules.values())
    how = "on Ascend's FP8 kernels"
    if is_emulated(torch.empty(0, device=device.current_device())):
        how = "emulated, which is exact but slower than no quantisation"
    return (
        f"MXFP8 ({_format_name(plan)}) in {linears} linear layers and {len(modules) - linears} sets of experts, {how}"
    )
