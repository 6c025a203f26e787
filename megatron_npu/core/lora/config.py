"""LoRA's settings, and which modules they name."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from megatron_npu.errors import named, raise_config_problems
from megatron_npu.options import option, value_problems

MOST_RANK = 4096
Spellings = Callable[[str], Iterable[str]]  # gives all the names by which a target may call a module
_LATENT_INPUTS = re.compile(r"\blinear_(q_proj|q_down_proj|kv_down_proj)$")


def fused_name(module: str) -> str:
    """Latent attention's projections of the hidden states count as parts of one matrix, `linear_qkv`."""
    return _LATENT_INPUTS.sub("linear_qkv", module)


def ends_with(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _own_and_fused(module: str) -> tuple[str, str]:
    return fused_name(module), module


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    lora_target_modules: list[str] | None = option(
        None, "Train adapters on the linear layers whose names end in one of these, and freeze all else."
    )
    lora_r: int = option(16, "The rank of each adapter.", least=1, most=MOST_RANK)
    lora_alpha: float = option(32.0, "An adapter's output is multiplied by this / --lora-r.", above=0)
    # Room for loaded adapters that need a higher rank than `lora_r`. It does not change the scale.
    least_rank: int = 0

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))

    @property
    def targets(self) -> list[str]:
        given = self.lora_target_modules
        return sorted({given} if isinstance(given, str) else set(given or ()))

    @property
    def rank(self) -> int:
        return max(self.lora_r, self.least_rank)

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_r

    def describe(self, parameters: int) -> str:
        """For the log. `parameters` counts those of all adapters."""
        text = f"rank {self.lora_r} and alpha {self.lora_alpha:g} on {' '.join(self.targets)}"
        if self.rank > self.lora_r:
            text += f", widened to rank {self.rank} at the same scale to hold the loaded adapters"
        return f"{text}; only these {parameters:,} parameters are trained"

    def names(self, module: str) -> bool:
        return any(ends_with(module, target) for target in self.targets)

    def adapted_as(self, module: str) -> str | None:
        """The name under which a target selects the module, or None. Modules with the same result share an A."""
        return next(filter(self.names, _own_and_fused(module)), None)

    def check_targets(self, modules: Mapping[str, str | None], spellings: Spellings = _own_and_fused) -> None:
        """`modules` is `weighted_modules` of the whole model. Each target must name linear layers, and no others."""
        raise_config_problems(self._target_problems(modules, spellings))

    def _target_problems(self, modules: Mapping[str, str | None], spellings: Spellings) -> Iterator[str]:
        linears = {name for module, kind in modules.items() if kind is None for name in spellings(module)}
        others = [(name, module) for module, kind in modules.items() if kind for name in spellings(module)]
        ends = ", ".join(sorted({name.rpartition(".")[2] for name in linears})) or "nothing"
        for target in self.targets:
            start = f"{named('--lora-target-modules')} has {target!r}, which"
            if other := next((module for name, module in others if ends_with(name, target)), None):
                yield f"{start} names the {modules[other]} {other}; only layers that end in {ends} can have adapters"
            elif not any(ends_with(name, target) for name in linears):
                yield f"{start} is the end of no linear layer's name; those end in {ends}"
