"""The dense MLP and the mixture of experts as kinds of block."""

import dataclasses
from types import SimpleNamespace

import numpy as np

from megatron_npu.core.models.block_kind import BlockKind, from_options
from megatron_npu.core.models.cost import FP32, INDEX, Cost, OpCosts, others_share
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.activation_options import has_gate
from megatron_npu.core.transformer.layer_pattern import is_in_moe_pattern
from megatron_npu.core.transformer.mlp import MLP, MLPSubmodules
from megatron_npu.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron_npu.core.transformer.moe.overlap_groups import default_group_count, group_cuts
from megatron_npu.core.transformer.shortcut_options import router_width, rows_per_token
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def mlp_spec(has_experts: bool, is_grouped: bool = False) -> ModuleSpec:
    if has_experts:
        return ModuleSpec(MoELayer, submodules=MoESubmodules.standard(is_grouped))
    return ModuleSpec(MLP, submodules=MLPSubmodules(ColumnParallelLinear, RowParallelLinear))


@dataclasses.dataclass(frozen=True)
class MLPKind(BlockKind):
    """The activation and the biases, which dense MLPs and experts have alike."""

    swiglu: bool
    gelu_tanh: bool
    geglu: bool
    quick_geglu: bool
    squared_relu: bool
    glu_linear_offset: float
    activation_func_clamp_value: float | None
    add_bias_linear: bool

    @property
    def matrix_count(self) -> int:
        return 3 if has_gate(self) else 2


@dataclasses.dataclass(frozen=True)
class DenseMLP(MLPKind):
    ffn_hidden_size: int

    def spec(self, config: TransformerConfig) -> ModuleSpec:
        return mlp_spec(has_experts=False)

    def products(self, seq_length: int) -> float:
        return self.matrix_count * self.hidden_size * self.ffn_hidden_size

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        return ops.part("mlp", ops.mlp(self.ffn_hidden_size, ops.keeps("mlp_norm")), ops.normed("mlp_norm"))


@dataclasses.dataclass(frozen=True)
class MoE(MLPKind):
    num_moe_experts: int
    moe_ffn_hidden_size: int
    moe_router_topk: int
    moe_router_score_function: str
    moe_router_pre_softmax: bool  # False if the chosen weights are normalised, which undoes it
    moe_router_topk_scaling_factor: float | None
    moe_router_num_groups: int | None
    moe_router_group_topk: int | None
    moe_router_group_score_topk: int | None
    moe_router_enable_expert_bias: bool
    moe_apply_probs_on_input: bool
    moe_shared_expert_intermediate_size: int | None
    shared_expert_gate: bool
    num_zero_experts: int

    @property
    def gated_expert_width(self) -> int:
        return 2 * self.moe_ffn_hidden_size

    def spec(self, config: TransformerConfig) -> ModuleSpec:
        return mlp_spec(has_experts=True, is_grouped=config.moe_grouped_gemm)

    def products(self, seq_length: int) -> float:
        active_width = rows_per_token(self) * self.moe_ffn_hidden_size + (self.moe_shared_expert_intermediate_size or 0)
        return self.hidden_size * (self.matrix_count * active_width + router_width(self))

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        config, cost = ops.config, self._router_cost(ops) + self._experts_cost(ops, zero_memory)
        if width := self.moe_shared_expert_intermediate_size:
            is_router_wide = bool(config.moe_router_dtype) and ops.item < FP32
            cost += ops.mlp(width, is_router_wide and ops.keeps("mlp_norm")).recomputed(0, zero_memory == "level1")
        return ops.part("moe", cost, ops.normed("mlp_norm"))

    def _router_cost(self, ops: OpCosts) -> Cost:
        config = ops.config
        scores, wide = ops.own_tokens * router_width(self) * FP32, config.moe_router_dtype and ops.item < FP32
        kept = ops.stream * FP32 / ops.item if wide else ops.normed("mlp_norm")
        kept += ops.normed("mlp_norm") if wide and self.num_zero_experts else 0  # what those experts multiply
        kept += scores * (2 + bool(config.moe_z_loss_coeff))
        return Cost.of(kept, 2 * scores + ops.stream, 2 * ops.own_tokens * ops.hidden * router_width(self))

    def _experts_cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        """Assumes that every expert gets an equal share of the tokens."""
        config, features = ops.config, ops.features
        owners, shards = config.expert_model_parallel_size, config.expert_tensor_parallel_size or 1
        if features.moe_tp_extend_ep:
            owners, shards = owners * shards, 1
        factor = config.moe_expert_capacity_factor or 1
        # Without an exchange the host never learns the counts, so a zero expert's choice still takes a row of zeros.
        has_spare_rows = owners * shards == 1 and not config.moe_expert_capacity_factor
        sent_rows = ops.own_tokens * (self.moe_router_topk if has_spare_rows else rows_per_token(self))
        sent_rows *= factor if config.moe_pad_expert_input_to_capacity else min(factor, 1)
        rows, width = sent_rows * shards, self.moe_ffn_hidden_size / shards
        message, wide, inner = (n * ops.item for n in (sent_rows * ops.hidden, rows * ops.hidden, rows * width))
        local_experts = max(self.num_moe_experts // owners, 1)
        matrices = local_experts * ops.hidden * width * (ops.halves + 1) * ops.item
        flops = 2 * rows * ops.hidden * width * (ops.halves + 1)

        kept = 6 * sent_rows * INDEX
        saved = ops.part("expert_fc1", Cost.of(wide * (zero_memory == "disable")))
        saved += ops.part("moe_act", Cost.of(ops.halves * inner * (zero_memory != "level1")))
        working = 2 * wide + (ops.halves + 1) * inner
        deferred = Cost().plus_backward(deferred=working)
        if features.moe_alltoall_overlap_comm:
            groups = features.moe_overlap_groups or default_group_count(int(message) // owners)
            working += ops.halves * inner * (zero_memory == "level1")
            working *= float(np.diff(group_cuts(local_experts, groups)).max()) / local_experts  # the largest group's
            working += (wide + message) * (1 if zero_memory == "disable" else 1.5)
        if not config.moe_grouped_gemm:
            kept += inner * ops.keeps("moe_act")
            working = 2 * wide
        elif not (features.gemm_gradient_accumulation_fusion or ops.is_frozen):
            working += matrices
        if config.moe_token_dispatcher_type == "allgather":
            working += ops.stream * owners * shards
            return saved + Cost.of(kept, working, flops, ep=2 * ops.stream * (owners * shards - 1)) + deferred
        trip = {"ep": message * others_share(owners), "etp": message * (shards - 1)}
        cost = saved + Cost.of(kept, working, flops, **{group: 2 * size for group, size in trip.items()}) + deferred
        if zero_memory == "disable":
            return cost
        return cost.plus_recompute(flops * ops.halves / (ops.halves + 1) * (zero_memory == "level1"), **trip)


def mlp_of(options: SimpleNamespace, index: int) -> BlockKind:
    """The MLP of the layer with this global index."""
    is_sparse = is_in_moe_pattern(index, options.moe_layer_freq, options.first_k_dense_replace)
    if not (options.num_moe_experts and is_sparse):
        return from_options(DenseMLP, options)
    width, topk = options.moe_ffn_hidden_size or options.ffn_hidden_size, options.moe_router_topk
    shared_width = options.moe_shared_expert_intermediate_size or (options.n_shared_experts or 0) * (width or 0)
    is_normalized = (options.norm_topk_prob and topk > 1) or options.moe_router_score_function == "sigmoid"
    groups, chosen = options.moe_router_num_groups, options.moe_router_group_topk
    factor, is_limited = options.moe_router_topk_scaling_factor, chosen and chosen < (groups or 0)
    return from_options(
        MoE,
        options,
        moe_ffn_hidden_size=width,
        num_zero_experts=options.num_zero_experts or 0,
        moe_shared_expert_intermediate_size=shared_width or None,
        moe_router_pre_softmax=options.moe_router_pre_softmax and not is_normalized,
        moe_router_topk_scaling_factor=None if factor == 1 else factor,
        moe_router_num_groups=groups if is_limited else None,
        moe_router_group_topk=chosen if is_limited else None,
        moe_router_group_score_topk=(options.moe_router_group_score_topk or topk // chosen) if is_limited else None,
    )
