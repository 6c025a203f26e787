"""How a family's config says which layers have a sliding window."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_npu.core.models.architecture import LayerKind

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class Windows:
    """The key `sliding_window` counts the keys that a query sees, its own included."""

    default_width: int | None = 4096
    in_layer: Callable[[dict[str, Any], int], bool] = lambda config, layer: True  # unless `layer_types` says
    reads_types: bool = True
    writes_types: bool = True
    has_switch: bool = False  # the width counts only with `use_sliding_window`

    def read(self, config: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
        """Adds the options of a config as its file has it, where a null width means none. Yields what is wrong."""
        count, width = options["num_layers"], config.get("sliding_window", self.default_width)
        if self.has_switch and not config.get("use_sliding_window"):
            width = None
        if self.reads_types and (types := config.get("layer_types")):
            if len(types) != count or not set(types) <= {_FULL, _SLIDING}:
                yield f"has layer_types that are not {count} of {_FULL} and {_SLIDING}; restore the original"
                return
            pattern = [int(kind == _SLIDING) for kind in types]
        else:
            pattern = [int(width is not None and self.in_layer(config, layer)) for layer in range(count)]
        if not any(pattern):
            return
        if type(width) is not int or width < 1:
            yield f"has layers with a window, but no valid sliding_window in effect ({width!r}); restore the original"
            return
        options.update(sliding_window=width, window_attn_skip_freq=None if all(pattern) else pattern)

    def describe(self, layers: Sequence[LayerKind]) -> dict[str, Any]:
        widths = [getattr(layer.mixer, "sliding_window", None) for layer in layers]
        width = max(filter(None, widths), default=None)
        config: dict[str, Any] = {"sliding_window": width}
        if self.writes_types:  # transformers wants a width even if no layer takes it
            types = [_SLIDING if each else _FULL for each in widths]
            config = {"sliding_window": width or self.default_width, "layer_types": types}
        if self.has_switch:  # older readers know no `layer_types`, and start the windows at `max_window_layers`
            config |= {
                "use_sliding_window": bool(width),
                "max_window_layers": widths.index(width) if width else len(widths),
            }
        return config


IN_EVEN_LAYERS = Windows(in_layer=lambda config, layer: layer % 2 == 0)
