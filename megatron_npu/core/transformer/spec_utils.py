"""A spec names a module's class and those of its parts, so that any of them can be swapped."""

import dataclasses
import importlib
import inspect
from typing import Any


@dataclasses.dataclass
class ModuleSpec:
    module: Any  # a class, a function, or (module path, name)
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    submodules: Any = None


def build_module(spec_or_module: Any, *args: Any, **kwargs: Any) -> Any:
    """Construct what a spec or a class describes. A plain function is returned as it is."""
    spec = spec_or_module if isinstance(spec_or_module, ModuleSpec) else ModuleSpec(spec_or_module)
    module = spec.module
    if isinstance(module, tuple):
        module = getattr(importlib.import_module(module[0]), module[1])
    if inspect.isfunction(module):
        return module
    if spec.submodules is not None:
        kwargs["submodules"] = spec.submodules
    return module(*args, **spec.params, **kwargs)
