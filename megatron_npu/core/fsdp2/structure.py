"""Queries on a model's tree of modules."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from megatron_npu.core.fsdp2.patterns import is_within


def text_config(model: nn.Module) -> Any:
    """transformers' config of the language model; None for a model of another kind."""
    config = getattr(model, "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config


def is_kept_in_fp32(model: nn.Module, parameter: str) -> bool:
    """Whether transformers keeps it so in a model of any type."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern.replace("*", ".*"), parameter) for pattern in patterns)


def outermost(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    kept: dict[str, nn.Module] = {}
    for name, module in modules.items():  # parents come first
        if not any(is_within(name, outer) for outer in kept):
            kept[name] = module
    return kept


def callable_parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module itself or, as hooks on a container never run, its elements."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for key, child in module.named_children():
            yield from callable_parts(f"{name}.{key}", child)
    else:
        yield name, module


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that the model declares indivisible, or else the elements of its outermost lists."""
    modules, declared = dict(model.named_modules()), getattr(model, "_no_split_modules", None) or ()
    if layers := {name: module for name, module in modules.items() if name and type(module).__name__ in declared}:
        return outermost(layers)
    lists = outermost({name: module for name, module in modules.items() if isinstance(module, nn.ModuleList)})
    return dict(part for name, module in lists.items() for part in callable_parts(name, module))


def parameter_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each parameter. A tied weight has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def tensor_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each parameter, and then of each buffer."""
    names = parameter_names(model)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        names.setdefault(buffer, []).append(name)
    return names
