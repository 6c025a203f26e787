"""Gated DeltaNet as a kind of block: its spec, its FLOPs and its cost."""

import dataclasses
import math

from megatron_npu.core.models.block_kind import BlockKind
from megatron_npu.core.models.cost import FP32, Cost, OpCosts, others_share
from megatron_npu.core.ops.delta_rule import SPAN_ELEMENTS, chunk_elements
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules, GatedNorm
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig

_ALIVE_IN_SPAN = 4.5  # how many times its `chunk_elements` a chunk holds at the peak of backward, as measured


@dataclasses.dataclass(frozen=True)
class DeltaNet(BlockKind):
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    add_bias_linear: bool

    @property
    def key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def convolved_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def projected_width(self) -> int:
        return self.convolved_width + self.value_width + 2 * self.linear_num_value_heads

    def spec(self, config: TransformerConfig) -> ModuleSpec:
        parts = GatedDeltaNetSubmodules(ColumnParallelLinear, GatedNorm, RowParallelLinear)
        return ModuleSpec(GatedDeltaNet, submodules=parts)

    def products(self, seq_length: int) -> float:
        """The recurrence has three products with its state. The extra work of running it by chunks is not counted."""
        with_weights = self.hidden_size * (self.projected_width + self.value_width)
        recurrence = 3 * self.linear_key_head_dim * self.value_width * (seq_length > 0)
        return with_weights + self.linear_conv_kernel_dim * self.convolved_width + recurrence

    def _core(self, ops: OpCosts) -> Cost:
        """The convolution and the delta rule, on whole sequences of the heads that this rank gets."""
        groups = math.ceil(self.linear_num_key_heads / (ops.tp * ops.cp))
        share, tokens = groups / self.linear_num_key_heads, ops.tokens * ops.cp
        heads, convolved, value = (
            share * width for width in (self.linear_num_value_heads, self.convolved_width, self.value_width)
        )
        key_size, chunk = self.linear_key_head_dim, min(ops.config.mamba_chunk_size, ops.seq_length)
        elements = ops.micro_batch_size * heads * chunk_elements(chunk, key_size, self.linear_value_head_dim)
        chunks = math.ceil(ops.seq_length / chunk)
        span = min(max(SPAN_ELEMENTS // elements, 1), chunks)
        inputs, states = tokens * (convolved + 2 * heads) * ops.item, math.ceil(chunks / span) * ops.micro_batch_size
        kept = tokens * (convolved * ops.item + 4 * heads * FP32) + states * key_size * value * FP32
        working = max(_ALIVE_IN_SPAN * span * elements, 4 * tokens * convolved) * FP32 + inputs
        flops = 2 * tokens * (3 * key_size * value + self.linear_conv_kernel_dim * convolved)
        sent = (inputs + tokens * value * ops.item) * others_share(ops.cp)
        return Cost.of(kept + inputs * (ops.cp > 1), working, flops, cp=sent).plus_recompute(flops)

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        projected, value = self.projected_width / ops.tp, self.value_width / ops.tp
        projection = ops.column_parallel(ops.hidden, projected, keeps_input=ops.keeps("attn_norm"))
        # The convolution and the gate keep views of the projection's output, and the norm keeps the core's.
        around = Cost.of(ops.column * (projected + value), 4 * ops.tokens * value * FP32)
        core = ops.part("core_attn", around) + ops.part("core_attn", self._core(ops), 0)
        return ops.part("qkv_linear", projection) + core + ops.part("attn_proj", ops.row_parallel(value))
