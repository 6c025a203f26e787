"""Fields that a program's subclass of TransformerConfig declares under the name of one of our later options.

Such a program implements its field itself. If the standard layers read the field too, they would apply a window or a
cap a second time, or build another kind of block. They therefore read these options from `config.our_view()`.
"""

import dataclasses
import functools
import warnings
from typing import Any

from megatron_npu.core.transformer.activation_options import ActivationOptions
from megatron_npu.core.transformer.delta_net_options import DeltaNetOptions
from megatron_npu.core.transformer.layer_options import LayerOptions
from megatron_npu.core.transformer.shortcut_options import ShortcutOptions
from megatron_npu.core.transformer.sparse_options import SparseOptions
from megatron_npu.options import fields_by_name

# The config has always had these, so a subclass that declares one gives it a new default.
_ALWAYS_OURS = ("rotary_interleaved", "layernorm_zero_centered_gamma", "window_size")
# The options that turn DeltaNet and sparse attention on. The sizes of those blocks are not read while they are off.
_SWITCHES = ("full_attention_interval", "linear_attention_freq", "linear_attention_type", "enable_dsa_indexer")


@functools.cache
def own_fields(config_class: Any) -> dict[str, Any]:
    """The later options that a subclass of TransformerConfig declares again, each with our default."""
    later, blocks = fields_by_name(ActivationOptions, LayerOptions, ShortcutOptions), (DeltaNetOptions, SparseOptions)
    later |= {name: field for name, field in fields_by_name(*blocks).items() if name in _SWITCHES}
    return {
        field.name: later[field.name].default
        for field in dataclasses.fields(config_class)
        if later.get(field.name, field) is not field and field.name not in _ALWAYS_OURS
    }


def warn_of_own_fields(config: Any) -> None:
    kind: type = type(config)
    if names := [name for name, default in own_fields(kind).items() if getattr(config, name) != default]:
        warnings.warn(
            f"{kind.__name__} declares {', '.join(names)}, so only your own code reads that; for the standard layers "
            "to apply it, drop the field and pass the value to the constructor",
            stacklevel=4,
        )
