"""Keeps the fields of a program's own config apart from options of the same name that we added after it was written.

Such a program computes what its field asks for, so our layers would otherwise apply a window or a cap a second time.
"""

import dataclasses
import functools
import warnings
from typing import Any

from megatron_npu.core.transformer.activation_options import ActivationOptions
from megatron_npu.core.transformer.layer_options import LayerOptions
from megatron_npu.options import fields_by_name

# The config has always had these, so a subclass that declares one gives it a new default.
_MEGATRONS = ("rotary_interleaved", "layernorm_zero_centered_gamma", "window_size")


@functools.cache
def own_fields(config_class: Any) -> dict[str, Any]:
    """The later options that a subclass of TransformerConfig declares again, each with our default."""
    later = fields_by_name(ActivationOptions, LayerOptions)
    return {
        field.name: later[field.name].default
        for field in dataclasses.fields(config_class)
        if later.get(field.name, field) is not field and field.name not in _MEGATRONS
    }


def warn_of_own_fields(config: Any) -> None:
    kind: type = type(config)
    if names := [name for name, default in own_fields(kind).items() if getattr(config, name) != default]:
        warnings.warn(
            f"{kind.__name__} declares {', '.join(names)}, so only your own code reads that; for the standard layers "
            "to apply it, drop the field and pass the value to the constructor",
            stacklevel=4,
        )
