"""Computes the products of a model's linear layers and experts in MXFP8. The weights themselves stay as they are."""

import functools
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from megatron_npu.core.fsdp2.config import QuantizeConfig
from megatron_npu.core.fsdp2.experts import ParallelExperts, RoutedExperts
from megatron_npu.core.fsdp2.patterns import is_within, matching_modules
from megatron_npu.core.fsdp2.structure import layers_of
from megatron_npu.core.fsdp2.tensor_parallel import SplitLinear
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.mxfp8 import BLOCK, FORMATS, how_computed
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.errors import ConfigError, raise_config_problems

LINEARS, EXPERTS = "quantize.linear.mx", "quantize.moe.mx"
_CONVERTED: dict[str, type[nn.Module]] = {LINEARS: nn.Linear, EXPERTS: RoutedExperts}


def mx_linear(input: Tensor, weight: Tensor, bias: Tensor | None, products: DenseProducts) -> Tensor:
    output = linear(input, weight, products)
    return output if bias is None else output + bias


class MXLinear(nn.Linear):
    """It shares the parameters of the layer that it replaces."""

    def __init__(self, plain: nn.Linear, products: DenseProducts) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias, self.products = plain.weight, plain.bias, products
        self.train(plain.training)

    def forward(self, input: Tensor) -> Tensor:
        return mx_linear(input, self.weight, self.bias, self.products)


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
                f"{name} is a {type(module).__name__}, and only plain linears, and experts without a "
                "dispatcher of your own, can be quantised; list it in quant_ignored_modules"
            )


def apply_quantization(model: nn.Module, plan: QuantizeConfig) -> str:
    """Returns a line for the log, which says what is quantised and whether the arithmetic is emulated."""
    raise_config_problems(quantization_problems(plan))
    modules, formats = _chosen(model, plan), FORMATS[_format_name(plan)]
    if not modules:
        raise ConfigError("the plan covers no linear layer and no experts; check quant_apply_modules and converters")
    raise_config_problems(list(_module_problems(modules))[:8])
    products = choose_kernels().in_mxfp8(formats).dense
    for name, module in modules.items():
        if isinstance(module, ParallelExperts):
            module.kernels = module.kernels.in_mxfp8(formats)
        elif isinstance(module, SplitLinear):
            module.product = functools.partial(mx_linear, products=products)
        elif isinstance(module, nn.Linear):
            model.set_submodule(name, MXLinear(module, products))
    linears = sum(isinstance(module, nn.Linear) for module in modules.values())
    how = how_computed(products)
    return (
        f"MXFP8 ({_format_name(plan)}) in {linears} linear layers and {len(modules) - linears} sets of experts, {how}"
    )
