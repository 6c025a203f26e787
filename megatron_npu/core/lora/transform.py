"""Freezes a model and gives its linear layers adapters."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.sharded_module import ModuleWrapper
from megatron_npu.core.lora.config import LoraConfig
from megatron_npu.core.parameters.adapter import A_SUFFIX, Adapter, is_factor
from megatron_npu.core.parameters.initialization import initialize_by_name
from megatron_npu.core.parameters.sharding import Box, global_name, set_sharding, sharding_of
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.indexer import indexers_of
from megatron_npu.core.transformer.module import is_ours
from megatron_npu.core.transformer.moe.experts import GroupedMLP
from megatron_npu.core.transformer.multi_latent_attention import DownProjection
from megatron_npu.errors import ConfigError

Model = Module | Sequence[Module]  # a model, or a rank's chunks of one
_OUT, _IN = -2, -1  # axes of a weight


class Site(NamedTuple):
    """A weight that can have an adapter, which `layer` then holds as `attribute`."""

    name: str  # of the module, on every layout
    layer: Module
    attribute: str
    weight: Tensor

    @property
    def adapter(self) -> Adapter | None:
        return getattr(self.layer, self.attribute, None)


def chunks_of(model: Model) -> list[Module]:
    """The model's chunks, without their wrappers."""
    if isinstance(model, ModuleWrapper):
        return chunks_of(model.module)
    if isinstance(model, Module) and not isinstance(model, torch.nn.ModuleList):
        return [model]
    return [chunk for each in model for chunk in chunks_of(each)]


def sites_of(model: Model) -> Iterator[Site]:
    for chunk in chunks_of(model):
        for path, layer in chunk.named_modules():
            if isinstance(layer, GroupedMLP):
                names = {"lora1": "weight1", "lora2": "weight2"}
            elif isinstance(layer, ColumnParallelLinear | RowParallelLinear | DownProjection):
                names = {} if layer.weight is None or sharding_of(layer.weight).is_vocabulary else {"lora": "weight"}
            else:
                continue
            for attribute, weight in names.items():
                name = global_name(chunk, f"{path}.{weight}".lstrip(".")).removesuffix(".weight")
                yield Site(name, layer, attribute, getattr(layer, weight))


def _factor(site: Site, axis: int, rank: int) -> Parameter:
    """A factor of zeros that is sharded like the weight along `axis`, with `rank` in place of the other axis."""
    record, layer = sharding_of(site.weight), site.layer

    def with_rank(length: int, other: int = rank) -> tuple[int, int]:
        return (length, other) if axis == _OUT else (other, length)

    runs = dict.fromkeys((box.offset[axis], box.shape[axis]) for box in record.boxes)
    lengths, first = [length for _, length in runs], record.boxes[0]
    local = torch.empty(*first.shape[:-2], *with_rank(sum(lengths)), device="meta")
    parts = zip(runs, local.split(lengths, axis), strict=True)
    is_split = sum(lengths) < record.global_shape[axis]
    is_partial = record.is_split or record.has_partial_grad
    if isinstance(layer, ColumnParallelLinear) and layer.communicates:  # it sums the gradient of A's output itself
        is_partial = layer.sequence_parallel
    bound = 1 / math.sqrt(record.global_shape[_IN])
    param = Parameter(site.weight.new_zeros(local.shape if isinstance(layer, GroupedMLP) else local.shape[-2:]))
    changes: dict[str, Any] = {
        "global_shape": (*record.global_shape[:-2], *with_rank(record.global_shape[axis])),
        "boxes": tuple(Box.of(part, (*first.offset[:-2], *with_rank(start, 0))) for (start, _), part in parts),
        "initializer": (lambda whole: whole.uniform_(-bound, bound)) if axis == _IN else None,
        "matrices": record.matrices if axis == _OUT else None,
    }
    set_sharding(
        param, dataclasses.replace(record, is_split=is_split, has_partial_grad=is_partial and not is_split, **changes)
    )
    return param


def _require_applied(attribute: str, layer: Module, *_: Any) -> None:
    if not getattr(layer, attribute).is_asked_for:
        raise ConfigError(
            f"{type(layer).__name__}.forward does not apply its LoRA adapter; call super().forward in it, or leave "
            "the layer out of --lora-target-modules"
        )


def add_adapters(chunk: Module, config: LoraConfig) -> None:
    """`apply_lora` for one chunk, without the check of the targets, which needs the whole model."""
    (chunk,) = chunks_of(chunk)
    if not config.targets:
        raise ConfigError("LoRA needs lora_target_modules; name the linear layers to adapt")
    if lora_config_of(chunk) or any(hasattr(param, "main_grad") for param in chunk.parameters()):
        raise ConfigError("apply LoRA once, and before the model is wrapped in DistributedDataParallel")
    chunk.requires_grad_(False)
    module: Any
    for module in chunk.modules():
        if getattr(module, "local_tokens_per_expert", None) is not None:
            module.local_tokens_per_expert = None  # without these counts, a router's bias stays as it is
    holders: dict[tuple[str, tuple[int, ...]], Adapter] = {}
    for site in list(sites_of(chunk)):
        if (name := config.adapted_as(site.name)) is None:
            continue
        matrix = name, sharding_of(site.weight).boxes[0].offset[:-2]  # sequential experts have one name
        a: Parameter | Adapter | None = holders.get(matrix)
        if a is None:
            initialize_by_name(a := _factor(site, _IN, config.rank), name + A_SUFFIX)
        setattr(site.layer, site.attribute, adapter := Adapter(a, _factor(site, _OUT, config.rank), config.scale))
        holders.setdefault(matrix, adapter)
        if not is_ours(site.layer.forward):
            site.layer.register_forward_hook(functools.partial(_require_applied, site.attribute))
    for indexer in indexers_of([chunk]):
        if not indexer.is_trained:  # no loss reaches its adapters, so weight decay would only shrink them
            indexer.requires_grad_(False)
    vars(chunk)["lora_config"] = config


def weighted_modules(model: Model) -> dict[str, str | None]:
    """By global name: None for a layer that can have an adapter, and the class of any other that has a weight."""
    sites = list(sites_of(model))
    known, found = {site.layer for site in sites}, dict[str, str | None]()
    for chunk in chunks_of(model):
        for path, layer in chunk.named_modules():
            if path and layer not in known and isinstance(getattr(layer, "weight", None), Parameter):
                found[global_name(chunk, path)] = type(layer).__name__
    return found | dict.fromkeys(site.name for site in sites)


def check_targets(model: Model, config: LoraConfig) -> None:
    """With a pipeline, all ranks must call it."""
    own = weighted_modules(model)
    stages = ranks.gather_on_all(own) if parallel_state.get_group("pp").size > 1 else [own]
    config.check_targets({name: kind for stage in stages for name, kind in stage.items()})


def apply_lora(model: Model, config: LoraConfig) -> None:
    """Call it before DistributedDataParallel, and on all ranks. The model then computes what it did, since B is zero.

    A is drawn from a seed made of its global name, so it does not depend on the layout.
    """
    check_targets(model, config)
    for chunk in chunks_of(model):
        add_adapters(chunk, config)


def lora_config_of(model: Model) -> LoraConfig | None:
    """What `apply_lora` was given, if the model has been through it."""
    config = vars(chunks_of(model)[0]).get("lora_config")
    return config if isinstance(config, LoraConfig) else None  # a program's model may have a LoRA of its own


def adapter_entries(sharded_state_dict: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in sharded_state_dict.items() if is_factor(getattr(entry, "key", ""))}


def base_entries(sharded_state_dict: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in sharded_state_dict.items() if not is_factor(getattr(entry, "key", ""))}


@contextlib.contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """Inside this the model computes what its base does. Gradients are off, since nothing would be trained."""
    modules = (module for chunk in chunks_of(model) for module in chunk.modules())
    adapters = [module for module in modules if isinstance(module, Adapter) and module.is_on]
    for adapter in adapters:
        adapter.is_on = False
    try:
        with torch.no_grad():
            yield
    finally:
        for adapter in adapters:
            adapter.is_on = True
