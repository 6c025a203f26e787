"""What the engine is asked to do. A list of patterns that is left out is derived from the model."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_npu.core.lora import LoraConfig
from megatron_npu.errors import ConfigError, named

DISPATCHERS = ("eager", "fused", "mc2")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class PlanError(ConfigError, RuntimeError):
    """A plan does not fit the model. Callers of MindSpeed's engine catch RuntimeError."""


def dtype_named(value: torch.dtype | str | None) -> torch.dtype | None:
    return _DTYPES[value] if isinstance(value, str) else value


@dataclasses.dataclass
class FSDPPlanConfig:
    ignored_modules: list[str] | None = None  # whole on every rank; their gradients are still averaged
    apply_modules: dict[str, dict[str, Any]] | None = None  # pattern -> arguments of fully_shard
    param_dtype: torch.dtype | str | None = None
    reduce_dtype: torch.dtype | str | None = None
    output_dtype: torch.dtype | str | None = None
    cast_forward_inputs: bool = True
    num_to_forward_prefetch: int = 0
    num_to_backward_prefetch: int = 0
    reshard_after_forward: bool = True  # the default for units whose `apply_modules` entry does not set it

    def problems(self) -> Iterator[str]:
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            if (value := getattr(self, name)) not in (None, *_DTYPES, *_DTYPES.values()):
                yield f"fsdp_plan.{name} is {value!r}; use {', '.join(_DTYPES)}, or one of those torch dtypes"
        for name in ("num_to_forward_prefetch", "num_to_backward_prefetch"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                yield f"fsdp_plan.{name} is {value!r}; use a whole number, 0 or more"


@dataclasses.dataclass
class TPPlanConfig:
    colwise_parallel: list[str] | None = None
    rowwise_parallel: list[str] | None = None
    sequence_parallel: list[str] | None = None  # norms that each rank runs on a share of the tokens


@dataclasses.dataclass
class CPPlanConfig:
    context_parallel_type: str | None = None
    is_pack: bool = False  # insist on position_ids, whose restarts mark the documents


@dataclasses.dataclass
class EPPlanConfig:
    apply_modules: list[str] | None = None
    dispatcher: str | Callable[..., torch.Tensor] | None = None
    apply_efsdp_modules: list[str] | None = None
    _gradient_divide_factor: float | None = None  # accepted for MindSpeed's callers; the layout decides the factor


@dataclasses.dataclass
class QuantizeConfig:
    quant_format: str | None = None
    quant_recipe: str | None = None
    block_size: int = 32
    quant_apply_modules: list[str] | None = None
    quant_ignored_modules: list[str] | None = None
    converters: list[str] | None = None
    extra_args: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class ParallelEngineConfig:
    """The two data-parallel sizes follow from the others and the number of ranks."""

    data_parallel_size: int = 1
    fully_shard_parallel_size: int = 1
    fsdp_plan: FSDPPlanConfig = dataclasses.field(default_factory=FSDPPlanConfig)
    tensor_parallel_size: int = 1
    tp_plan: TPPlanConfig = dataclasses.field(default_factory=TPPlanConfig)
    context_parallel_size: int = 1
    context_parallel_type: str = "ulysses"
    cp_plan: CPPlanConfig | None = None
    expert_parallel_size: int = 1
    expert_fully_shard_parallel_size: int = 1
    expert_data_parallel_size: int = 1
    ep_plan: EPPlanConfig = dataclasses.field(default_factory=lambda: EPPlanConfig(dispatcher="eager"))
    recompute: bool = False
    recompute_plan: list[str] = dataclasses.field(default_factory=list)
    quantization_plan: QuantizeConfig = dataclasses.field(default_factory=QuantizeConfig)
    use_fused_rmsnorm: bool = False
    use_flash_attn: bool = False  # context parallelism always uses that kernel
    lora_plan: LoraConfig | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) is None and field.default_factory is not dataclasses.MISSING:
                setattr(self, field.name, field.default_factory())
        if problems := list(self._problems()):
            raise PlanError(*problems)

    def _problems(self) -> Iterator[str]:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and (not isinstance(value, int) or value < 1):
                yield f"{field.name} is {value!r}; use a whole number, 1 or more"
        plans = {
            "fsdp_plan": FSDPPlanConfig,
            "tp_plan": TPPlanConfig,
            "cp_plan": CPPlanConfig,
            "ep_plan": EPPlanConfig,
            "quantization_plan": QuantizeConfig,
            "lora_plan": LoraConfig,
        }
        if wrong := [name for name, kind in plans.items() if not isinstance(getattr(self, name), kind | None)]:
            yield from (f"{name} is {getattr(self, name)!r}; pass a {plans[name].__name__}" for name in wrong)
            return
        yield from self.fsdp_plan.problems()
        if self.lora_plan and not self.lora_plan.targets:
            yield "lora_plan has no lora_target_modules; name the linear layers to adapt"
        if self.lora_plan and self.quantization_plan.quant_recipe:
            yield f"LoRA does not work with quantised products; remove quant_recipe or {named('--lora-target-modules')}"
        for kind in (self.context_parallel_type, self.cp_plan and self.cp_plan.context_parallel_type):
            if kind not in (None, "ulysses", "ring"):
                yield f"context_parallel_type is {kind!r}; use 'ulysses' or 'ring'"
        if not callable(dispatcher := self.ep_plan.dispatcher) and dispatcher not in (None, *DISPATCHERS):
            yield f"ep_plan.dispatcher is {dispatcher!r}; use {', '.join(DISPATCHERS)} or a function"
