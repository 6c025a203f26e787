"""Freezes a transformers model, and gives adapters to its linears and experts once TP and EP have split those."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megatron_npu.core.fsdp2.experts import ParallelExperts, RoutedExperts
from megatron_npu.core.fsdp2.lora_targets import is_stack, matrix_shape, targeted_sites, weight_sites
from megatron_npu.core.fsdp2.structure import is_kept_in_fp32, parameter_names
from megatron_npu.core.fsdp2.tensor_parallel import SplitLinear
from megatron_npu.core.fsdp2.tensors import local, local_region, split_parameter
from megatron_npu.core.lora.config import LoraConfig
from megatron_npu.core.lora.transform import Site
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.parameters.adapter import A_SUFFIX, Adapter, LowRank, factors_in_use
from megatron_npu.core.runtime.rng import derive_seed
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.core.tensor_parallel.mappings import copy_to_tensor_model_parallel_region
from megatron_npu.errors import ConfigError, named


def stored_name(parameter: str) -> str:
    """A checkpoint names the factors of a stack as it does a linear's: `experts.down_proj.lora.a`."""
    return re.sub(r"(?<=_proj)_lora(?=\.[ab]$)", ".lora", parameter)


def _product(layer: Any, products: DenseProducts, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (factors := factors_in_use(layer.lora)) is None:
        return F.linear(input, weight, bias)
    pair = [local(factors.a), local(factors.b)]
    if isinstance(layer, SplitLinear):  # one factor is whole, and each rank finds only a part of its gradient
        pair[layer.axis] = copy_to_tensor_model_parallel_region(pair[layer.axis], layer.group)
    output = linear(input, weight, products, adapter=LowRank(pair[0], pair[1], factors.scale))
    return output if bias is None else output + bias


class LoraLinear(nn.Linear):
    """It shares the parameters of the layer that it replaces."""

    def __init__(self, plain: Any, products: DenseProducts) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias, self.products = plain.weight, plain.bias, products
        self.train(plain.training)

    def forward(self, input: Tensor) -> Tensor:
        return _product(self, self.products, input, self.weight, self.bias)


def freeze(model: nn.Module, dtype: torch.dtype | None, narrowed: Sequence[nn.Module]) -> None:
    """With a `dtype` to compute in, the weights of `narrowed` are kept in that, and the others in fp32."""
    model.requires_grad_(False)
    narrow = {parameter for module in narrowed for parameter in module.parameters()}
    kinds = [(names, dtype if each in narrow else torch.float32) for each, names in parameter_names(model).items()]
    del narrow  # so that each weight is freed as soon as it is replaced
    for names, kept_in in kinds if dtype else ():
        if (weight := model.get_parameter(names[0])).is_floating_point():
            is_wide = is_kept_in_fp32(model, names[0])  # as an export has it
            frozen = nn.Parameter(weight.detach().to(torch.float32 if is_wide else kept_in), requires_grad=False)
            for owner, _, key in (name.rpartition(".") for name in names):
                model.get_submodule(owner).register_parameter(key, frozen)


def _factor(site: Site, shape: tuple[int, ...], dtype: torch.dtype, axis: int) -> nn.Parameter:
    """Zeros. If TP or EP has split the weight along `axis`, so is the factor."""
    whole = nn.Parameter(torch.zeros(shape, dtype=dtype, device=site.weight.device))
    if isinstance(site.weight, DTensor) and site.weight.placements[0].is_shard(axis):
        return split_parameter(whole, site.weight.device_mesh, axis)
    return whole


def _require_called(name: str, adapter: Adapter, block: nn.Module, *_: Any) -> None:
    if not adapter.is_asked_for:
        raise ConfigError(
            f"{type(block).__name__} does not call {name}, so its adapter would have no effect; leave that layer out "
            f"of {named('--lora-target-modules')}"
        )


def _adapting_layer(model: nn.Module, site: Site, dtype: torch.dtype | None) -> nn.Module:
    """The site's layer, or one put in its place that applies an adapter."""
    path, products = site.name.rpartition(".")[0] if is_stack(site) else site.name, choose_kernels().dense
    layer = model.get_submodule(path)
    if isinstance(layer, SplitLinear):
        layer.product = functools.partial(_product, layer, products)
    elif not isinstance(layer, RoutedExperts):
        layer = ParallelExperts(layer, path, None, dtype) if is_stack(site) else LoraLinear(layer, products)
        model.set_submodule(path, layer)
    return layer


def add_adapters(model: nn.Module, config: LoraConfig, dtype: torch.dtype | None) -> None:
    """Call `initialize_adapters` once the model is on its device. With a `dtype`, the factors are fp32 masters."""
    for site in targeted_sites(model, config):
        (*experts, rows, columns), kept_in = matrix_shape(site), torch.float32 if dtype else site.weight.dtype
        a = _factor(site, (*experts, config.rank, columns), kept_in, 0 if experts else 1)
        b = _factor(site, (*experts, rows, config.rank), kept_in, 0)
        _adapting_layer(model, site, dtype).register_module(site.attribute, adapter := Adapter(a, b, config.scale))
        if not experts:
            block = model.get_submodule(site.name.rpartition(".")[0])
            block.register_forward_hook(functools.partial(_require_called, site.name, adapter))
    vars(model)["lora_config"] = config


def adapters_of(model: nn.Module) -> Iterator[tuple[Site, LowRank]]:
    return ((site, site.adapter.factors) for site in weight_sites(model).values() if site.adapter is not None)


@torch.no_grad()
def initialize_adapters(model: nn.Module, seed: int) -> None:
    """Each A, and each expert's, is drawn whole from a seed made of its name, so no layout changes it."""
    for site, (a, b, _) in adapters_of(model):
        local(b).zero_()
        *experts, rows, columns = local_region(a)
        numbers, bound = range(experts[0].start, experts[0].stop) if experts else [0], 1 / math.sqrt(a.shape[-1])
        for expert, own in zip(numbers, local(a) if experts else [local(a)], strict=True):
            generator = torch.Generator().manual_seed(derive_seed(seed, site.name + A_SUFFIX, expert))
            whole = torch.empty(a.shape[-2:], dtype=torch.float32, device="cpu")
            own.copy_(whole.uniform_(-bound, bound, generator=generator)[rows, columns])
