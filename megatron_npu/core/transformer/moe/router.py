"""The top-k router."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.parameters.initialization import replicated_parameter
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.rng import activation_noise
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.core.tensor_parallel.mappings import gather_rows
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.moe.losses import (
    LossPart,
    with_balance_loss,
    with_balance_loss_of_records,
    z_loss_part,
)
from megatron_npu.core.transformer.moe.metrics import RouterTally
from megatron_npu.core.transformer.moe.routed_tokens import RoutedTokens
from megatron_npu.core.transformer.moe.routing import balance_scores, choose_experts, within_capacity
from megatron_npu.core.transformer.shortcut_options import router_width
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A routing, and what the router's losses are computed from."""

    routing: Routing  # what is dispatched: `kept`, with any padding to the capacity
    chosen: Routing  # the top-k, before any slot is dropped
    kept: Routing  # without the slots that a capacity drops
    logits: Tensor
    scores: Tensor
    sequences: int


class TopKRouter(MegatronModule):
    """Maps [s, b, h] to Megatron's `probs` and `routing_map`, both [s * b, experts].

    The MoE layer does not build those two dense tensors. It calls `choose`, starts to exchange the counts, and then
    calls `with_losses`.

    Zero experts are numbered last. The router treats them like real experts in the losses, the bias and the load.
    """

    expert_bias: Tensor | None
    local_tokens_per_expert: Tensor | None
    _tokens: RoutedTokens | None = None

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        if config.num_moe_experts is None:
            raise ConfigError("a router needs experts; set num_moe_experts")
        if config.moe_router_dtype == "fp64" and device.device_type() == "npu":
            raise ConfigError("an NPU has no float64; use --moe-router-dtype fp32")
        self.num_experts, self.topk = router_width(config), config.moe_router_topk
        self.layer_number: int | None = None
        self.sharers, self.context_size = config.group("tp-cp"), config.group("cp").size
        # Megatron's alltoall_seq fills the experts' capacity from the tokens of all TP ranks.
        is_gathered = config.moe_token_dispatcher_type == "alltoall_seq" and config.sequence_parallel
        self.capacity_sharers = config.group("tp") if is_gathered else collectives.ALONE
        self.weight = replicated_parameter(config, (self.num_experts, config.hidden_size), config.init_method)
        if config.add_bias_linear:  # otherwise the name is left to subclasses
            self.bias = replicated_parameter(config, self.weight.shape[:1], None)
        bias = counts = None
        if config.moe_router_enable_expert_bias:
            bias, counts = (self.weight.new_zeros(self.num_experts, dtype=t) for t in (torch.float32, torch.int64))
        self.register_buffer("expert_bias", bias)
        self.register_buffer("local_tokens_per_expert", counts, persistent=False)
        self.tally, self.kernels = RouterTally(), config.kernels()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "TopKRouter":
        """The bias follows the model to a device but not to 16 bits, where its small steps would round away."""
        bias = self.expert_bias
        super()._apply(fn, *args, **kwargs)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self

    def set_layer_number(self, layer_number: int | None) -> None:
        self.layer_number = self.tally.layer_number = layer_number

    @contextlib.contextmanager
    def given(self, tokens: RoutedTokens | None) -> Iterator[None]:
        """Tells the router that its input is `tokens.take(hidden_states)`, without a new argument to `forward`."""
        outer, self._tokens = self._tokens, tokens  # a paired backward pass may recompute this very layer meanwhile
        try:
            yield
        finally:
            self._tokens = outer

    def gating(self, input: Tensor) -> Tensor:
        dtype = _DTYPES.get(self.config.moe_router_dtype or "", input.dtype)
        fused = self.config.gradient_accumulation_fusion and hasattr(self.weight, "main_grad")
        logits = linear(input.to(dtype), self.weight.to(dtype), self.kernels.dense, fused=fused)
        return logits + self.bias.to(dtype) if self.config.add_bias_linear else logits

    def _logits(self, input: Tensor) -> Tensor:
        if self.training and (eps := self.config.moe_input_jitter_eps):
            with activation_noise(self.config.sequence_parallel):
                input = input * torch.empty_like(input).uniform_(1 - eps, 1 + eps)
        return self.gating(input)

    def _count(self, experts: Tensor, sequences: int = 1, has_empty_slots: bool = False) -> Tensor:
        counts = self.kernels.permutation.count(experts, self.num_experts + has_empty_slots, sequences)
        return counts[:, : self.num_experts]

    def _choose(self, logits: Tensor) -> Choice:
        sequences = logits.shape[1] if logits.dim() == 3 else 1
        logits = logits.reshape(-1, self.num_experts)
        chosen, weights, scores = choose_experts(logits, self.config, self.expert_bias)
        sent = kept = routing = Routing(chosen.int(), weights, self._count(chosen)[0])
        if (factor := self.config.moe_expert_capacity_factor) is not None:
            kept, sent = self._drop(routing, factor)
        return Choice(sent, routing, kept, logits, scores, sequences)

    def _keep(self, routing: Routing, is_kept: Tensor, capacity: int, is_padded: bool) -> Routing:
        is_dropped = ~is_kept
        experts = routing.experts.masked_fill(is_dropped, self.num_experts)
        weights, counts = routing.weights.masked_fill(is_dropped, 0), self._count(experts, has_empty_slots=True)[0]
        return Routing(experts, weights, counts, True, min(capacity, len(experts)), is_padded)

    def _capacity(self, tokens: int, factor: float) -> int:
        return min(math.ceil(tokens * self.topk / self.num_experts * factor), tokens)

    def _drop(self, routing: Routing, factor: float) -> tuple[Routing, Routing]:
        """The slots within the capacity, and the routing to dispatch, which may be padded to the capacity."""
        group, whole, is_padded = self.capacity_sharers, routing, self.config.moe_pad_expert_input_to_capacity
        sizes = self._tokens.counts if self._tokens and group.size > 1 else [len(routing.experts)] * group.size
        if group.size > 1:
            experts, weights = (_gathered(x, group, sizes) for x in (routing.experts, routing.weights))
            whole = Routing(experts, weights, self._count(experts)[0])
        capacity = self._capacity(sum(sizes), factor)
        is_kept = within_capacity(whole, capacity, self.config.moe_token_drop_policy)
        if zero_experts := self.config.our_view().num_zero_experts:  # they have room for any number of tokens
            is_kept |= whole.experts >= self.num_experts - zero_experts
        own = slice(sum(sizes[: group.rank]), sum(sizes[: group.rank + 1]))
        kept = self._keep(routing, is_kept[own], capacity, is_padded and group.size == 1)
        if kept.is_padded and self._tokens and (padding := self._tokens.padding):
            # Messages keep the size that they have without padding, so that no rank has to wait for the counts.
            room = self._capacity(sizes[0] + padding, factor)
            return kept, dataclasses.replace(kept, capacity=room, left_out=padding)
        if not is_padded or group.size == 1:
            return kept, kept
        # The ranks fill one capacity together, so each has a share of the padding that no one knows in advance.
        return kept, Routing.from_dense(kept.dense()[0], self._keep(whole, is_kept, capacity, True).dense()[1][own])

    def choose(self, input: Tensor) -> Choice:
        return self._choose(self._logits(input))

    def _loss_weight(self, all_tokens: int) -> float:
        """Undoes a later division of the gradients: by the step's tokens, or by CP, whose parts must be summed."""
        if not self.config.calculate_per_token_loss:
            return self.context_size
        return all_tokens if self._tokens is None or self._tokens.loss_count is None else self._tokens.loss_count

    def _with_balance_loss(
        self, choice: Choice, per_sequence: bool, all_tokens: int, weight: float
    ) -> tuple[Tensor, LossPart]:
        config, tokens, weights = self.config, self._tokens, choice.routing.weights
        counted = choice.kept if config.moe_router_load_balancing_type == "seq_aux_loss" else choice.chosen
        scores = balance_scores(choice.scores, config, self.expert_bias)
        if per_sequence and tokens is not None and not tokens.are_rows:
            return with_balance_loss_of_records(weights, scores, counted.experts, tokens, self.sharers, weight)
        runs = choice.sequences if per_sequence else 1
        counts = counted.counts[None] if runs == 1 else self._count(counted.experts, runs, counted.has_empty_slots)
        scores = scores.view(len(scores) // max(runs, 1), runs, self.num_experts)
        return with_balance_loss(weights, scores, counts, self.topk, self.sharers, weight, all_tokens // max(runs, 1))

    def with_losses(self, choice: Choice) -> Routing:
        """Record the routing in the metrics, and attach the gradients of the router's losses to its weights."""
        config, routing, losses = self.config, choice.routing, {}
        # Recompute runs its first pass without grad, so this counts each micro-batch once.
        if not (self.training and torch.is_grad_enabled()):
            return routing
        all_tokens = len(choice.logits) * self.sharers.size if self._tokens is None else self._tokens.total
        kind, weights, weight = config.moe_router_load_balancing_type, routing.weights, self._loss_weight(all_tokens)
        per_sequence = kind == "seq_aux_loss" or (kind == "none" and config.features.seq_aux)
        if config.moe_aux_loss_coeff and (per_sequence or kind in ("aux_loss", "pai_megatron_aux_loss")):
            weights, losses["load_balancing_loss"] = self._with_balance_loss(
                choice, per_sequence, all_tokens, config.moe_aux_loss_coeff * weight
            )
        if config.moe_z_loss_coeff:
            losses["z_loss"] = LossPart(z_loss := z_loss_part(choice.logits, all_tokens))
            weights = MoEAuxLossAutoScaler.apply(weights, z_loss * (config.moe_z_loss_coeff * weight))
        self.tally.add(losses, choice.chosen.counts, choice.kept.counts)
        if self.local_tokens_per_expert is not None:
            self.local_tokens_per_expert += choice.kept.counts
        return dataclasses.replace(routing, weights=weights)

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.with_losses(self._choose(logits)).dense()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return self.routing(self._logits(input))


def _gathered(own: Tensor, group: collectives.Group, sizes: list[int]) -> Tensor:
    if len(set(sizes)) == 1:
        return collectives.all_gather(own, group, "the routing").wait()
    return gather_rows(own.detach(), group, sizes, "the routing")
