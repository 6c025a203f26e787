"""The base class of the kinds of attention and MLP. Each gives its spec, its FLOPs and its cost."""

import abc
import dataclasses
from types import SimpleNamespace
from typing import Any, TypeVar

from megatron_npu.core.models.cost import Cost, OpCosts
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig

Kind = TypeVar("Kind")


def from_options(kind: type[Kind], options: SimpleNamespace, **in_effect: Any) -> Kind:
    """A dataclass whose fields have the values of the options of their names, unless `in_effect` gives others."""
    names = kind.__dataclass_fields__.keys() - in_effect  # type: ignore[attr-defined]
    return kind(**{name: getattr(options, name) for name in names}, **in_effect)


@dataclasses.dataclass(frozen=True)
class BlockKind(abc.ABC):
    """Each field is named after an option. Options that compute the same function give equal fields."""

    hidden_size: int

    @property
    def later_mlps(self) -> tuple["BlockKind", ...]:
        """For an MLP: those that follow it in the same layer, each after another mixer and its own norms."""
        return ()

    def layer_spec(self, plain: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
        """For an MLP: the spec of its layer, given that of a plain layer with this block in it."""
        return plain

    def in_mtp(self) -> "BlockKind":
        """The block of an MTP layer, if the decoder's last layer has this one."""
        return self

    @abc.abstractmethod
    def spec(self, config: TransformerConfig) -> ModuleSpec:
        """The spec of the module that computes this block."""

    @abc.abstractmethod
    def products(self, seq_length: int) -> float:
        """The multiplications in one token's forward pass: those of matmuls, and of causal attention on average."""

    @abc.abstractmethod
    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        """The block's memory, FLOPs and traffic on one rank. `zero_memory` is its layer's --moe-zero-memory."""
