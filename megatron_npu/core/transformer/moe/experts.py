"""A rank's routed experts. Under expert TP their output is a partial sum, which the dispatcher completes."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core import parallel_state
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.parameters.adapter import Adapter, factors_in_use
from megatron_npu.core.parameters.initialization import new_parameter
from megatron_npu.core.parameters.sharding import Bands, Box, Initializer, Sharding, set_sharding, sharding_of
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.tensor_parallel.fp8 import linear_kernels, require_whole_blocks
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.mlp import MLP, MLPSubmodules
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.moe.expert_kernel import ExpertKernel, ExpertWeight, run_experts
from megatron_npu.core.transformer.moe.grouped_bias import GroupedBias
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import raise_config_problems


def _row_groups(count: int, tokens_per_expert: Tensor | Sequence[int] | RowGroups, rows: Tensor) -> RowGroups:
    groups = RowGroups.of(tokens_per_expert, rows)
    if groups.size != count:
        raise ValueError(f"tokens_per_expert has {groups.size} counts; give one for each of {count} experts")
    return groups


class GroupedMLP(MegatronModule):
    """All local experts in one grouped matmul per projection.

    The stored shapes are Megatron's, and mislead: the memory of `weight1` is [experts, h, 2f], and that of `weight2`
    [experts, f, h]. The biases are flat, which also keeps weight decay off them: [experts, 2f] and [experts, h].
    """

    def __init__(self, num_local_experts: int, config: TransformerConfig) -> None:
        super().__init__(config)
        self.num_local_experts, self.placement = num_local_experts, ExpertPlacement.of(config)
        self.activation, self.products = Activation.of(config), linear_kernels(config, is_expert=True).grouped
        self._dense_products = config.kernels().dense
        self.global_names = {"weight1": "experts.linear_fc1.weight", "weight2": "experts.linear_fc2.weight"}
        self.global_names |= {"lora1": "experts.linear_fc1.lora", "lora2": "experts.linear_fc2.lora"}
        self.lora1: Adapter | None = None
        self.lora2: Adapter | None = None
        hidden, shards = config.hidden_size, self.placement.shards.size
        whole = config.moe_ffn_hidden_size
        raise_config_problems(divisibility_problems("--moe-ffn-hidden-size", whole, "the expert TP size", shards))
        require_whole_blocks(self.products, "--moe-ffn-hidden-size", whole, self.placement.shards)
        width, halves = whole // shards, 2 if config.gated_linear_unit else 1
        self._matrix_shapes = (num_local_experts, hidden, halves * width), (num_local_experts, width, hidden)
        fc1, fc2 = (torch.empty(shape, device="meta").mT for shape in self._matrix_shapes)  # as [experts, out, in]
        first, share = self.placement.owners.rank * num_local_experts, self.placement.shards.rank * width
        self.weight1 = self._parameter(
            (hidden, num_local_experts * halves * width),
            (halves * whole, hidden),
            [Box.of(half, (first, index * whole + share, 0)) for index, half in enumerate(fc1.chunk(halves, 1))],
            config.init_method,
            (("gate", whole), ("up", whole)) if halves == 2 else None,
        )
        self.weight2 = self._parameter(
            (num_local_experts * width, hidden),
            (hidden, whole),
            [Box.of(fc2, (first, 0, share))],
            config.output_layer_init_method,
        )
        self.weight1.partition_dim, self.weight2.partition_dim = 1, 0  # type: ignore[attr-defined]
        if config.add_bias_linear:  # otherwise the names are left to subclasses
            self.global_names |= {"bias1": "experts.linear_fc1.bias", "bias2": "experts.linear_fc2.bias"}
            inner, outer = (torch.empty(shape[::2], device="meta") for shape in self._matrix_shapes)
            boxes = [Box.of(half, (first, index * whole + share)) for index, half in enumerate(inner.chunk(halves, 1))]
            self.bias1 = self._parameter((inner.numel(),), (halves * whole,), boxes)
            self.bias2 = self._parameter((outer.numel(),), (hidden,), [Box.of(outer, (first, 0))], is_split=False)

    def _parameter(
        self,
        stored: tuple[int, ...],
        logical: tuple[int, ...],
        boxes: list[Box],
        initializer: Initializer | None = None,
        matrices: Bands | None = None,
        is_split: bool = True,
    ) -> Parameter:
        record = Sharding(
            global_shape=(self.num_local_experts * self.placement.owners.size, *logical),
            boxes=tuple(boxes),
            tensor_group=self.placement.shards,
            data_group=parallel_state.get_group("edp"),
            is_split=is_split,
            has_partial_grad=not is_split,
            is_expert=True,
            is_stacked=True,
            initializer=initializer,
            matrices=matrices,
        )
        return new_parameter(self.config, stored, record)

    def _grouped_biases(self) -> list[GroupedBias | None]:
        if not self.config.add_bias_linear:
            return [None, None]
        shares = (self.bias1, 1), (self.bias2, 1 / self.placement.shards.size)
        return [GroupedBias(x, len(x) // self.num_local_experts, self._dense_products, share) for x, share in shares]

    def kernel(self) -> ExpertKernel:
        config, weights, adapters = self.config, (self.weight1, self.weight2), (self.lora1, self.lora2)
        biases = self._grouped_biases()
        fc1, fc2 = (
            ExpertWeight(weight, functools.partial(Tensor.view, size=shape), factors_in_use(adapter), bias)
            for weight, shape, adapter, bias in zip(weights, self._matrix_shapes, adapters, biases, strict=True)
        )
        fused = config.features.gemm_gradient_accumulation_fusion
        products = self.products.for_stacks(*(each.matrices(each.parameter.detach()) for each in (fc1, fc2)))
        return ExpertKernel(fc1, fc2, self.activation, products, fused, config.moe_apply_probs_on_input)

    def forward(
        self,
        permuted_local_hidden_states: Tensor,
        tokens_per_expert: Tensor | Sequence[int] | RowGroups,
        permuted_probs: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        groups = _row_groups(self.num_local_experts, tokens_per_expert, permuted_local_hidden_states)
        return run_experts(self.kernel(), permuted_local_hidden_states, groups, permuted_probs), None


class SequentialMLP(MegatronModule):
    """One MLP per local expert, run in turn. Its checkpoints are interchangeable with GroupedMLP's."""

    def __init__(self, num_local_experts: int, config: TransformerConfig, submodules: MLPSubmodules) -> None:
        super().__init__(config)
        self.num_local_experts, owners = num_local_experts, config.group("ep")
        self._shards = config.group("etp").size
        experts = [MLP(config, submodules, is_expert=True) for _ in range(num_local_experts)]
        self.local_experts = torch.nn.ModuleList(experts)
        self.global_names = {"local_experts": "experts"}
        vars(self.local_experts)["global_names"] = dict.fromkeys(map(str, range(num_local_experts)), "")
        for index, expert in enumerate(self.local_experts, owners.rank * num_local_experts):
            for param in expert.parameters():
                record = sharding_of(param, inside_expert=True)
                if param is getattr(expert.linear_fc2, "bias", None):  # each shard adds a share of it
                    record = dataclasses.replace(record, has_partial_grad=True)
                set_sharding(param, record.stacked(index, owners.size * num_local_experts))

    def _run(self, expert: torch.nn.Module, rows: Tensor, probs: Tensor | None) -> Tensor:
        output, bias = expert(rows, probs)
        if bias is None:
            return output
        bias = bias / self._shards
        return output + bias if probs is None else torch.addcmul(output, probs.unsqueeze(-1).to(bias.dtype), bias)

    def forward(
        self,
        permuted_local_hidden_states: Tensor,
        tokens_per_expert: Tensor | Sequence[int] | RowGroups,
        permuted_probs: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        rows, probs = permuted_local_hidden_states, permuted_probs
        counts = _row_groups(self.num_local_experts, tokens_per_expert, rows).counts
        if probs is not None and self.config.moe_apply_probs_on_input:
            rows, probs = (rows * probs.unsqueeze(-1)).to(rows.dtype), None
        scales = [None] * len(counts) if probs is None else probs.split(counts)
        # An expert without rows runs too: its weights need a zero gradient, and their hooks must fire.
        work = zip(self.local_experts, rows.split(counts), scales, strict=True)
        return torch.cat([self._run(expert, own, scale) for expert, own, scale in work]), None
