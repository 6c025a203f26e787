"""From logits [tokens, experts] to each token's experts and weights. Pure functions."""

import torch
from torch import Tensor

from megatron_npu.core.ops.norm import at_least_fp32
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _within_best_groups(selection: Tensor, groups: int, chosen_groups: int, counted: int) -> Tensor:
    grouped = selection.unflatten(1, (groups, -1))
    merit = grouped.topk(counted, dim=-1).values.sum(-1)
    excluded = torch.ones_like(merit, dtype=torch.bool).scatter_(1, merit.topk(chosen_groups, dim=-1).indices, False)
    return grouped.masked_fill(excluded.unsqueeze(-1), -torch.inf).flatten(1)


def _choice(scores: Tensor, config: TransformerConfig, expert_bias: Tensor | None) -> Tensor:
    """The experts of each token, [tokens, topk]."""
    topk, (tokens, experts) = config.moe_router_topk, scores.shape
    if config.features.fix_router:
        return torch.arange(tokens * topk, device=scores.device).view(tokens, topk) % experts
    selection = scores if expert_bias is None else scores + expert_bias
    if config.moe_router_num_groups and config.moe_router_group_topk:
        counted = config.moe_router_group_score_topk or topk // config.moe_router_group_topk
        selection = _within_best_groups(selection, config.moe_router_num_groups, config.moe_router_group_topk, counted)
    return selection.topk(topk, dim=-1).indices


def choose_experts(logits: Tensor, config: TransformerConfig, expert_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights, zero outside the choice, and the choice as a bool map."""
    topk, scores = config.moe_router_topk, at_least_fp32(logits)
    is_sigmoid = config.moe_router_score_function == "sigmoid"
    if is_sigmoid:
        scores = scores.sigmoid()
    elif config.moe_router_pre_softmax:
        scores = scores.softmax(-1)

    chosen = _choice(scores.detach(), config, expert_bias)
    weights = scores.gather(1, chosen)
    if not is_sigmoid and not config.moe_router_pre_softmax:
        weights = weights.softmax(-1)
    elif topk > 1 and (is_sigmoid or config.features.norm_topk_prob):
        weights = _normalized(weights)
    if config.moe_router_topk_scaling_factor is not None:
        weights = weights * config.moe_router_topk_scaling_factor
    probs = torch.zeros_like(logits).scatter(1, chosen, weights.to(logits.dtype))
    return probs, torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)


def balance_scores(logits: Tensor, config: TransformerConfig, expert_bias: Tensor | None = None) -> Tensor:
    """The share of each token that the balance loss credits to each expert."""
    if config.moe_router_score_function == "softmax":
        return at_least_fp32(logits).softmax(-1)
    scores = at_least_fp32(logits).sigmoid()
    if config.moe_router_load_balancing_type == "none":  # --seq-aux
        return _normalized(scores if expert_bias is None else scores + expert_bias)
    return _normalized(scores) if config.moe_router_topk > 1 else scores


def capacity_slots(probs: Tensor, routing_map: Tensor, capacity: int, policy: str) -> Tensor:
    """A map of `capacity` tokens per expert: the ones it keeps, then padding. Ties go to the earlier token."""
    priority = probs.detach().masked_fill(~routing_map, -1) if policy == "probs" else routing_map.float()
    first = priority.argsort(dim=0, descending=True, stable=True)[:capacity]
    return torch.zeros_like(routing_map).scatter_(0, first, True)
