"""A spec names a module's class and those of its parts, so that any of them can be swapped."""

import dataclasses
import importlib
import inspect
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass
class ModuleSpec:
    module: Any  # a class, a function, or (module path, name)
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    submodules: Any = None


def import_module(module_path: Sequence[str]) -> Any:
    """What (module, name) names."""
    module, name = module_path
    return getattr(importlib.import_module(module), name)


def get_module(spec_or_module: Any, **kwargs: Any) -> Any:
    """The class or function that a spec names."""
    module = spec_or_module.module if isinstance(spec_or_module, ModuleSpec) else spec_or_module
    return import_module(module) if isinstance(module, tuple) else module


def build_module(spec_or_module: Any, *args: Any, **kwargs: Any) -> Any:
    """Construct what a spec or a class describes. A plain function is returned as it is."""
    spec = spec_or_module if isinstance(spec_or_module, ModuleSpec) else ModuleSpec(spec_or_module)
    if inspect.isfunction(module := get_module(spec)):
        return module
    if spec.submodules is not None:
        kwargs["submodules"] = spec.submodules
    return module(*args, **spec.params, **kwargs)


def build_input_projection(spec: Any, config: Any, inputs: int, outputs: int, **overrides: Any) -> Any:
    """A column-parallel linear layer whose output stays split over the tensor-parallel ranks."""
    options = {"gather_output": False, "bias": False, "skip_bias_add": False, "is_expert": False} | overrides
    return build_module(spec, inputs, outputs, config=config, init_method=config.init_method, **options)


def build_output_projection(spec: Any, config: Any, inputs: int, is_expert: bool = False) -> Any:
    """A row-parallel linear layer from a split input to the hidden size. It returns its bias without adding it."""
    options = {"input_is_parallel": True, "bias": config.add_bias_linear, "skip_bias_add": True, "is_expert": is_expert}
    init_method = config.output_layer_init_method
    return build_module(spec, inputs, config.hidden_size, config=config, init_method=init_method, **options)
