"""MindSpeed-LLM's router flags, some of which count only under certain balancing types."""

import argparse
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.features import ROUTING_OF_TYPE
from megatron_npu.errors import CheckpointError
from megatron_npu.options import flag_of_name
from megatron_npu.training.checkpointing.stored_flags import common_to_load
from megatron_npu.training.flags.pairing import derive_overlap

_READS_NORM_TOPK_PROB = ("aux_loss", "softmax_topk")


def routing_in_effect(args: argparse.Namespace) -> dict[str, Any]:
    """The options that the balancing type overrules, with the values that it gives them."""
    kind = getattr(args, "moe_router_load_balancing_type", "aux_loss")
    if kind in ROUTING_OF_TYPE:
        return dict(ROUTING_OF_TYPE[kind])
    # In any other case the chosen weights add up to 1 already, so --norm-topk-prob changes nothing.
    can_differ = getattr(args, "moe_router_pre_softmax", False) and getattr(args, "moe_router_topk", 2) > 1
    is_softmax = getattr(args, "moe_router_score_function", "softmax") == "softmax"
    return {"norm_topk_prob": False} if can_differ and is_softmax and kind not in _READS_NORM_TOPK_PROB else {}


def settle_routing(args: argparse.Namespace) -> set[str]:
    """Apply `routing_in_effect`. Returns the options that a loaded model's flags must not fill."""
    fixed = routing_in_effect(args)
    is_plain_type = args.moe_router_load_balancing_type not in ROUTING_OF_TYPE
    if is_plain_type and fixed and args.norm_topk_prob and _checkpoint_divides_weights(args):
        return set()  # a checkpoint that was trained with normalised weights keeps them
    if dropped := [flag_of_name(name) for name, value in fixed.items() if getattr(args, name) and not value]:
        args.parse_notices.append(
            f"--moe-router-load-balancing-type {args.moe_router_load_balancing_type} does not read {', '.join(dropped)}"
        )
    vars(args).update(fixed)
    return set() if is_plain_type else set(fixed)


def _checkpoint_divides_weights(args: argparse.Namespace) -> bool:
    try:
        stored = common_to_load(args).get("args")
    except CheckpointError:  # loading reports it on every rank
        return False
    return getattr(stored, "norm_topk_prob", False) and getattr(stored, "moe_router_pre_softmax", False)


def derive_moe_flags(args: argparse.Namespace) -> Iterator[str]:
    """Fills in what MindSpeed's spellings stand for, and yields what start-up should say about them."""
    if args.router_gating_in_fp32:
        args.moe_router_dtype = args.moe_router_dtype or "fp32"
    width, count = args.moe_shared_expert_intermediate_size, args.n_shared_experts
    if width and count and width != count * (args.moe_ffn_hidden_size or args.ffn_hidden_size):
        args.n_shared_experts = None
        yield f"--moe-shared-expert-intermediate-size {width} overrides --n-shared-experts {count}"
    derive_overlap(args)
    if args.fix_router:
        yield "--fix-router ignores the router's choice, so the loss is unreliable; use it only to measure speed"
    if args.moe_zero_memory == "level0" and args.moe_zero_memory_num_layers:
        yield "--moe-zero-memory-num-layers does nothing without --moe-zero-memory level1; all layers use level0"
    is_gathered = args.moe_token_dispatcher_type == "allgather" and args.expert_model_parallel_size > 1
    if is_gathered and (args.moe_shortcut or args.num_zero_experts):
        yield "the allgather dispatcher sends every token, and hides no transfer behind a shortcut; alltoall is faster"
    kind = args.moe_router_load_balancing_type
    if args.norm_topk_prob and args.moe_router_topk == 1:
        yield "--norm-topk-prob leaves a token's only weight as it is, since a weight of 1 would give no gradient"
    if args.seq_aux and kind in _READS_NORM_TOPK_PROB:
        yield "--seq-aux counts only under --moe-router-load-balancing-type none"
    if args.moe_aux_loss_coeff and (kind == "softmax_topk" or (kind == "none" and not args.seq_aux)):
        yield f"--moe-router-load-balancing-type {kind} has no balance loss for --moe-aux-loss-coeff to weigh"
