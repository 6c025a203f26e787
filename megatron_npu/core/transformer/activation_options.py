"""The options that choose the activation of every MLP and expert, and the rules between them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from megatron_npu.core.ops.activations import Function, gelu_tanh, quick_gelu, squared_relu
from megatron_npu.options import flag_of_name, option

# Each switch's function, and whether it has a gate.
SWITCHES: dict[str, tuple[Function, bool]] = {
    "gelu_tanh": (gelu_tanh, True),
    "geglu": (F.gelu, True),
    "quick_geglu": (quick_gelu, True),
    "squared_relu": (squared_relu, False),
}


def clamp_value(text: str) -> float | None:
    """A limit of 0 stands for none."""
    return float(text) or None


@dataclasses.dataclass(kw_only=True)
class ActivationOptions:
    gelu_tanh: bool = option(False, "A gated GELU in each MLP, approximated with tanh.")
    geglu: bool = option(False, "A gated GELU in each MLP.")
    quick_geglu: bool = option(False, "A gated x sigmoid(1.702 x) in each MLP.")
    squared_relu: bool = option(False, "The square of ReLU in each MLP, without a gate.")
    glu_linear_offset: float = option(0.0, "In a gated activation, add this to the half that the gate multiplies.")
    activation_func_clamp_value: float | None = option(
        None,
        "Before a gated activation, keep the gate below this limit, and the other half within plus and minus it.",
        flags=["--activation-func-clamp-value", "--swiglu-limit"],
        parse=clamp_value,
        above=0,
    )


def has_gate(options: Any) -> bool:
    """Whether the activation is gated. `options` is the flags, or a kind of MLP."""
    return options.swiglu or any(getattr(options, name) for name, (_, is_gated) in SWITCHES.items() if is_gated)


def settle_activation(config: Any) -> Iterator[str]:
    """Sets a TransformerConfig's `activation_func` and `gated_linear_unit` from its switch, and yields the problems."""
    ours = config.our_view()
    chosen = [name for name in SWITCHES if getattr(ours, name)]
    flags = list(map(flag_of_name, chosen))
    if chosen and config.activation_func not in (F.gelu, SWITCHES[chosen[0]][0]):
        flags.insert(0, "--swiglu" if config.activation_func is F.silu else "activation_func")
    if len(flags) > 1:
        yield f"{' and '.join(flags)} each choose the MLP's activation; give one of them"
    elif chosen and config.gated_linear_unit and not SWITCHES[chosen[0]][1]:
        yield f"{chosen[0]} has no gate, and gated_linear_unit asks for one; drop either, or use activation_func"
    elif chosen:
        config.activation_func, config.gated_linear_unit = SWITCHES[chosen[0]]
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if getattr(ours, name) and not config.gated_linear_unit and len(flags) < 2:
            yield f"{flag_of_name(name)} needs a gated activation; give --swiglu, --geglu, --gelu-tanh or --quick-geglu"
