"""LongCat's shortcut MoE as a kind of block: an MoE, a dense MLP beside it, and a dense layer after that."""

import dataclasses
from types import SimpleNamespace

from megatron_npu.core.models.block_kind import BlockKind, from_options
from megatron_npu.core.models.cost import FP32, Cost, OpCosts
from megatron_npu.core.models.mlps import DenseMLP, MoE
from megatron_npu.core.transformer.moe.stepwise import can_resend
from megatron_npu.core.transformer.shortcut_layer import ShortcutLayer, ShortcutLayerSubmodules
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig


@dataclasses.dataclass(frozen=True)
class ShortcutMoE(MoE):
    """Its products and its cost include the first dense MLP. The second is in `later_mlps`."""

    moe_shortcut: bool
    ffn_hidden_size: int

    @property
    def dense(self) -> DenseMLP:
        return from_options(DenseMLP, SimpleNamespace(**vars(self)))

    @property
    def later_mlps(self) -> tuple[BlockKind, ...]:
        return (self.dense,)

    def layer_spec(self, plain: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
        parts = ShortcutLayerSubmodules(**vars(plain.submodules), dense_mlp=self.dense.spec(config))
        return ModuleSpec(ShortcutLayer, submodules=parts)

    def products(self, seq_length: int) -> float:
        return super().products(seq_length) + self.dense.products(seq_length)

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        if not ops.keeps("moe") and can_resend(ops.config):
            experts = self._router_cost(ops) + self._experts_cost(ops, "level1")
        else:
            experts = super().cost(ops, zero_memory)
        # The MoE keeps the input that the two share, unless all it keeps is the router's wider copy.
        keeps_input = bool(ops.config.moe_router_dtype) and ops.item < FP32 and not self.num_zero_experts
        dense = ops.mlp(self.ffn_hidden_size, keeps_input and ops.keeps("mlp_norm"))
        return ops.part("mlp", dense, keeps_input * ops.normed("mlp_norm")) + ops.dropout() + experts


def with_shortcut(mlp: BlockKind, options: SimpleNamespace) -> BlockKind:
    return from_options(ShortcutMoE, options, **vars(mlp)) if options.moe_shortcut and isinstance(mlp, MoE) else mlp
