"""The Mixture-of-Experts layer: route, dispatch, compute, combine, and add the shared expert."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.mlp import MLPSubmodules
from megatron_npu.core.transformer.module import MegatronModule, is_ours, is_standard
from megatron_npu.core.transformer.moe.all_to_all import ZeroMemory
from megatron_npu.core.transformer.moe.experts import GroupedMLP, SequentialMLP
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.core.transformer.moe.routed_tokens import RoutedTokens
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron_npu.core.transformer.moe.token_dispatcher import (
    DISPATCHERS,
    MoEAlltoAllTokenDispatcher,
    MoETokenDispatcher,
)
from megatron_npu.core.transformer.moe.zero_experts import (
    combine_with_zero_experts,
    counts_of_real,
    split_dense_routing,
    split_routing,
    zero_output,
)
from megatron_npu.core.transformer.spec_utils import ModuleSpec, build_module
from megatron_npu.core.transformer.stage_layers import get_transformer_layer_offset
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class MoESubmodules:
    experts: Any = None
    shared_experts: Any = None

    @classmethod
    def standard(cls, grouped: bool) -> "MoESubmodules":
        linears = MLPSubmodules(ColumnParallelLinear, RowParallelLinear)
        experts = ModuleSpec(GroupedMLP) if grouped else ModuleSpec(SequentialMLP, submodules=linears)
        return cls(experts, ModuleSpec(SharedExpertMLP, params={"gate": False}, submodules=linears))


class MoELayer(MegatronModule):
    """Maps [s / tp, b, h] to the same shape, and None for the bias.

    The padding that `packed_seq_params` marks is taken out before the router, so only the shared expert sees it.
    """

    def __init__(
        self, config: TransformerConfig, submodules: MoESubmodules | None = None, layer_number: int | None = None
    ) -> None:
        super().__init__(config)
        features, submodules = config.features, submodules or MoESubmodules.standard(config.moe_grouped_gemm)
        self.router = TopKRouter(config)
        self.num_real_experts = config.num_moe_experts or 0
        self.local_expert_indices = list(ExpertPlacement.of(config).local_experts(self.num_real_experts))
        self.num_local_experts = len(self.local_expert_indices)
        dispatcher = DISPATCHERS[config.moe_token_dispatcher_type]
        self.token_dispatcher = dispatcher(self.num_local_experts, self.local_expert_indices, config)
        self.experts = build_module(submodules.experts, self.num_local_experts, config)
        self.shared_experts = None
        if config.moe_shared_expert_intermediate_size:
            self.shared_experts = build_module(submodules.shared_experts, config=config)

        self.is_pipelined = features.moe_alltoall_overlap_comm
        self.part_policy = ActivationPolicy(config)
        self.overlaps = self.is_pipelined or (config.moe_shared_expert_overlap and self.shared_experts is not None)
        self.repeats_tokens = config.group("tp").size > 1 and not config.sequence_parallel
        needs_grouped = self.is_pipelined or features.moe_tp_extend_ep or features.gemm_gradient_accumulation_fusion
        if needs_grouped and not isinstance(self.experts, GroupedMLP):
            raise ConfigError("the config's features need GroupedMLP; build the spec with moe_grouped_gemm=True")
        self.set_layer_number(layer_number)

    def set_layer_number(self, layer_number: int | None) -> None:
        self.layer_number = layer_number
        self.router.set_layer_number(layer_number)
        if layer_number is not None:
            self.token_dispatcher.name = f"MoE layer {layer_number}"
        self.zero_memory = self._zero_memory_level()

    def _zero_memory_level(self) -> ZeroMemory:
        level, count = self.config.features.moe_zero_memory, self.config.features.moe_zero_memory_num_layers
        if level != "level1" or count is None:
            return level
        index = 0 if self.layer_number is None else self.layer_number - 1 - get_transformer_layer_offset(self.config)
        chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
        chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
        return "level1" if index * chunks + chunk < count else "level0"

    def _routed_tokens(self, hidden_states: Tensor, packing: PackedSeqParams | None) -> RoutedTokens | None:
        """Which positions are routed, or None for all. Every pass calls this first, so it also checks the layout."""
        if self.repeats_tokens and self.training and torch.is_grad_enabled():
            raise ConfigError("training an MoE layer with tensor parallelism needs --sequence-parallel; set it")
        return None if packing is None else RoutedTokens.of(packing, hidden_states, self.config)

    def _routing_of(self, tokens: RoutedTokens | None) -> contextlib.AbstractContextManager[None]:
        return self.router.given(tokens) if isinstance(self.router, TopKRouter) else contextlib.nullcontext()

    def _prepare(
        self, hidden_states: Tensor, groups: int | None = 1, zero_memory: ZeroMemory | None = None
    ) -> tuple[Any, Tensor | None]:
        """Route and sort the tokens. Returns the dispatcher's handle, and each token's factor for zero experts.

        The exchange of counts starts as soon as the experts are chosen.
        """
        router, dispatcher, real = self.router, self.token_dispatcher, self.num_real_experts
        if is_standard(router, TopKRouter, "forward", "routing"):
            choice = router.choose(hidden_states)
            counts = dispatcher.exchange_counts(counts_of_real(choice.routing, real))
            routing, factor = split_routing(router.with_losses(choice), real)
        else:
            probs, routing_map, factor = self._route_densely(hidden_states)
            routing = Routing.from_dense(probs, routing_map)
            counts = dispatcher.exchange_counts(routing)
        return dispatcher.prepare(hidden_states, routing, counts, groups, zero_memory or self.zero_memory), factor

    def _route_densely(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        probs, routing_map = self.router(hidden_states)
        return split_dense_routing(probs, routing_map, self.num_real_experts)

    def _run_experts(self, handle: Any) -> None:
        rows, groups, probs = handle.finish_dispatch()
        keeps_counts_on_device = is_standard(self.experts, GroupedMLP, "forward")
        handle.start_combine(self.experts(rows, groups if keeps_counts_on_device else groups.as_tensor(), probs)[0])

    def _without_overlap(self, hidden_states: Tensor, routed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The experts' output for the `routed` tokens, and the shared expert's for all `hidden_states`."""
        dispatcher, shared = self.token_dispatcher, self.shared_experts
        if not is_standard(dispatcher, MoETokenDispatcher, "token_permutation", "token_unpermutation"):
            probs, routing_map, factor = self._route_densely(routed)
            dispatched = dispatcher.token_permutation(routed, probs, routing_map)
            output, _ = dispatcher.token_unpermutation(*self.experts(*dispatched))
            output = output.flatten(0, -2) if factor is None else output.flatten(0, -2) + zero_output(routed, factor)
            return output, None if shared is None else shared(hidden_states)
        handle, factor = self._prepare(routed)
        shared_output = None if shared is None else shared(hidden_states)  # runs during the host sync
        handle.start_dispatch()
        self._run_experts(handle)
        return combine_with_zero_experts(handle, routed, factor), shared_output

    def _with_overlap(self, hidden_states: Tensor, routed: Tensor) -> tuple[Tensor, Tensor | None]:
        dispatcher, shared = self.token_dispatcher, self.shared_experts
        assert isinstance(dispatcher, MoEAlltoAllTokenDispatcher)
        groups = self.config.features.moe_overlap_groups if self.is_pipelined else 1
        if is_prepared := is_ours(dispatcher.depart):
            handle, factor = self._prepare(routed, groups)
        else:
            probs, routing_map, factor = self._route_densely(routed)
            handle = dispatcher.depart(routed, probs, routing_map, groups, self.zero_memory)

        # The shared expert runs half during the dispatch and half during the combine, or whole if recomputed.
        inner = shared.expand(hidden_states) if shared is not None and self.zero_memory != "level1" else None
        if is_prepared:
            handle.start_dispatch()
        if self.is_pipelined:
            handle.run_overlapped(self.experts.kernel())
        else:
            self._run_experts(handle)
        if shared is None:
            return combine_with_zero_experts(handle, routed, factor), None
        if inner is None:  # torch's checkpoint, because ours does not work with autograd.grad
            shared_output = torch.utils.checkpoint.checkpoint(shared, hidden_states, use_reentrant=False)
        else:
            shared_output = shared.finish(inner, hidden_states)
        return combine_with_zero_experts(handle, routed, factor), shared_output

    def _run(self, tokens: RoutedTokens | None, hidden_states: Tensor) -> Tensor:
        run = self._with_overlap if self.overlaps else self._without_overlap
        with self._routing_of(tokens):
            output, shared_output = run(hidden_states, hidden_states if tokens is None else tokens.take(hidden_states))
        output = (output if tokens is None else tokens.put_back(output)).view_as(hidden_states)
        return output if shared_output is None else output + shared_output

    def forward(self, hidden_states: Tensor, packed_seq_params: PackedSeqParams | None = None) -> tuple[Tensor, None]:
        run = functools.partial(self._run, self._routed_tokens(hidden_states, packed_seq_params))
        return self.part_policy.run("moe", run, hidden_states), None
