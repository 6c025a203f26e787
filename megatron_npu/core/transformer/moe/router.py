"""The top-k router."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import collectives, device
from megatron_npu.core.initialization import new_parameter
from megatron_npu.core.rng import activation_noise
from megatron_npu.core.sharding import describe
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.moe.losses import MoEAuxLossAutoScaler, balance_loss_part, z_loss_part
from megatron_npu.core.transformer.moe.metrics import RouterTally
from megatron_npu.core.transformer.moe.routing import balance_scores, capacity_slots, choose_experts
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


class TopKRouter(MegatronModule):
    """Maps [s, b, h] to `probs` and `routing_map`, both [s * b, experts]."""

    expert_bias: Tensor | None
    local_tokens_per_expert: Tensor | None

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        if config.num_moe_experts is None:
            raise ConfigError("a router needs experts; set num_moe_experts")
        if config.moe_router_dtype == "fp64" and device.device_type() == "npu":
            raise ConfigError("an NPU has no float64; use --moe-router-dtype fp32")
        self.num_experts, self.topk = config.num_moe_experts, config.moe_router_topk
        self.layer_number: int | None = None
        self.sharers, self.context_size = config.group("tp-cp"), config.group("cp").size
        # Megatron's alltoall_seq fills the experts' capacity from the tokens of all TP ranks.
        is_gathered = config.moe_token_dispatcher_type == "alltoall_seq" and config.sequence_parallel
        self.capacity_sharers = config.group("tp") if is_gathered else collectives.ALONE
        shape = (self.num_experts, config.hidden_size)
        record = describe(shape, has_partial_grad=config.sequence_parallel, initializer=config.init_method)
        self.weight = new_parameter(config, shape, record)
        bias = counts = None
        if config.moe_router_enable_expert_bias:
            bias, counts = (self.weight.new_zeros(self.num_experts, dtype=t) for t in (torch.float32, torch.int64))
        self.register_buffer("expert_bias", bias)
        self.register_buffer("local_tokens_per_expert", counts, persistent=False)
        self.tally = RouterTally()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "TopKRouter":
        """The bias follows the model to a device but not to 16 bits, where its small steps would round away."""
        bias = self.expert_bias
        super()._apply(fn, *args, **kwargs)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self

    def set_layer_number(self, layer_number: int | None) -> None:
        self.layer_number = self.tally.layer_number = layer_number

    def gating(self, input: Tensor) -> Tensor:
        dtype = _DTYPES.get(self.config.moe_router_dtype or "", input.dtype)
        return linear(input.to(dtype), self.weight.to(dtype))

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        sequences = logits.shape[1] if logits.dim() == 3 else 1
        logits = logits.reshape(-1, self.num_experts)
        probs, chosen = choose_experts(logits, self.config, self.expert_bias)
        kept = sent = chosen
        if self.config.moe_expert_capacity_factor is not None:
            slots = self._capacity_slots(probs, chosen, self.config.moe_expert_capacity_factor)
            kept = chosen & slots
            probs, sent = probs * kept, slots if self.config.moe_pad_expert_input_to_capacity else kept
        # Recompute runs its first pass without grad, so this counts each micro-batch once.
        if self.training and torch.is_grad_enabled():
            probs = self._learn(probs, logits, chosen, kept, sequences)
        return probs, sent

    def _capacity_slots(self, probs: Tensor, chosen: Tensor, factor: float) -> Tensor:
        group, tokens = self.capacity_sharers, len(probs)
        probs, chosen = (collectives.all_gather(x, group, "the routing").wait() for x in (probs, chosen))
        capacity = math.ceil(len(probs) * self.topk / self.num_experts * factor)
        slots = capacity_slots(probs, chosen, capacity, self.config.moe_token_drop_policy)
        return slots.narrow(0, group.rank * tokens, tokens)

    def _learn(self, probs: Tensor, logits: Tensor, chosen: Tensor, kept: Tensor, sequences: int) -> Tensor:
        """Count the routing, and tie the router's losses to `probs`."""
        config, losses, terms = self.config, {}, []
        kind = config.moe_router_load_balancing_type
        per_sequence = kind == "seq_aux_loss" or (kind == "none" and config.features.seq_aux)
        if config.moe_aux_loss_coeff and (per_sequence or kind in ("aux_loss", "pai_megatron_aux_loss")):
            counted, runs = kept if kind == "seq_aux_loss" else chosen, sequences if per_sequence else 1
            shape = (len(logits) // max(runs, 1), runs, self.num_experts)
            scores = balance_scores(logits, config, self.expert_bias).view(shape)
            losses["load_balancing_loss"] = balance_loss_part(scores, counted.view(shape), self.topk, self.sharers)
            terms.append(config.moe_aux_loss_coeff * losses["load_balancing_loss"])
        if config.moe_z_loss_coeff:
            losses["z_loss"] = z_loss_part(logits, self.sharers)
            terms.append(config.moe_z_loss_coeff * losses["z_loss"])
        kept_counts = kept.sum(0)
        self.tally.add(losses, kept_counts if kept is chosen else chosen.sum(0), kept_counts)
        if self.local_tokens_per_expert is not None:
            self.local_tokens_per_expert += kept_counts
        if not terms:
            return probs
        # Gradients are later divided by all tokens, or else averaged over CP, where these parts must add up.
        weight = len(logits) * self.sharers.size if config.calculate_per_token_loss else self.context_size
        return MoEAuxLossAutoScaler.apply(probs, sum(terms) * weight)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        if self.training and (eps := self.config.moe_input_jitter_eps):
            with activation_noise(self.config.sequence_parallel):
                input = input * torch.empty_like(input).uniform_(1 - eps, 1 + eps)
        return self.routing(self.gating(input))
