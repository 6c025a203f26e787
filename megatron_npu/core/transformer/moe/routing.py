"""From logits [tokens, experts] to each token's experts and weights. Pure functions."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.ops.numerics import at_least_fp32, sorting_order
from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _within_best_groups(selection: Tensor, groups: int, chosen_groups: int, counted: int) -> Tensor:
    grouped = selection.unflatten(1, (groups, -1))
    group_scores = grouped.topk(counted, dim=-1).values.sum(-1)
    excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(
        1, group_scores.topk(chosen_groups, dim=-1).indices, False
    )
    return grouped.masked_fill(excluded.unsqueeze(-1), -torch.inf).flatten(1)


def _choice(scores: Tensor, config: TransformerConfig, expert_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scores of each token's experts, and those experts, both [tokens, topk]."""
    topk, (tokens, experts) = config.moe_router_topk, scores.shape
    if config.features.fix_router:
        chosen = torch.arange(tokens * topk, device=scores.device).view(tokens, topk) % experts
        return scores.gather(1, chosen), chosen
    selection = scores if expert_bias is None else scores + expert_bias
    if config.moe_router_num_groups and config.moe_router_group_topk:
        counted = config.moe_router_group_score_topk or topk // config.moe_router_group_topk
        selection = _within_best_groups(selection, config.moe_router_num_groups, config.moe_router_group_topk, counted)
    values, chosen = selection.topk(topk, dim=-1)
    return values if selection is scores else scores.gather(1, chosen), chosen


class _ChosenAndAll(torch.autograd.Function):
    """The chosen scores, which are known already, and all scores. Backward joins their gradients in one op."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(chosen)
        return values.detach(), scores.detach()

    @staticmethod
    def backward(ctx: Any, grad_chosen: Tensor, grad_all: Tensor) -> tuple[Tensor, None, None]:
        (chosen,) = ctx.saved_tensors
        return grad_all.scatter_add(1, chosen, grad_chosen), None, None


def choose_experts(
    logits: Tensor, config: TransformerConfig, expert_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's experts and their weights, [tokens, topk], and the scores that `balance_scores` takes."""
    topk, scores = config.moe_router_topk, at_least_fp32(logits)
    is_sigmoid = config.moe_router_score_function == "sigmoid"
    if is_sigmoid:
        scores = scores.sigmoid()
    elif config.moe_router_pre_softmax:
        scores = scores.softmax(-1)

    weights, chosen = _choice(scores.detach(), config, expert_bias)
    weights, scores = _ChosenAndAll.apply(scores, weights, chosen)
    if not is_sigmoid and not config.moe_router_pre_softmax:
        weights = weights.softmax(-1)
    elif topk > 1 and (is_sigmoid or config.features.norm_topk_prob):
        weights = _normalized(weights)
    if config.moe_router_topk_scaling_factor is not None:
        weights = weights * config.moe_router_topk_scaling_factor
    return chosen, weights.to(logits.dtype), scores


def balance_scores(scores: Tensor, config: TransformerConfig, expert_bias: Tensor | None = None) -> Tensor:
    """The share of each token that the balance loss credits to each expert."""
    if config.moe_router_score_function == "softmax":
        return scores if config.moe_router_pre_softmax else scores.softmax(-1)
    if config.moe_router_load_balancing_type == "none":  # --seq-aux
        return _normalized(scores if expert_bias is None else scores + expert_bias)
    return _normalized(scores) if config.moe_router_topk > 1 else scores


def within_capacity(routing: Routing, capacity: int, policy: str) -> Tensor:
    """Which slots their expert keeps, [tokens, topk]. Ties go to the earlier token."""
    experts, size = routing.experts.reshape(-1), len(routing.counts)
    if policy == "probs" and len(experts) > 1:
        by_weight = at_least_fp32(routing.weights.detach()).reshape(-1).argsort(descending=True, stable=True)
        order = by_weight.index_select(0, sorting_order(experts.index_select(0, by_weight), size))
    else:
        order = sorting_order(experts, size)
    limits = routing.counts.cumsum(0, dtype=torch.int32) - routing.counts + capacity
    rows = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return (torch.empty_like(rows).scatter_(0, order, rows) < limits.index_select(0, experts)).view_as(routing.experts)
