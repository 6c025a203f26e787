"""Shrinks a launch to a toy model on a few ranks that has the same features, and to the same toy on one rank."""

import argparse
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.context_parallel.method import Method, layers_with_own_method, method_in_training
from megatron_npu.core.runtime.stage_placement import stage_placement
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.core.transformer.delta_net_options import delta_net_pattern
from megatron_npu.options import fields_by_name, options_of
from megatron_npu.tools.plan.launch import Launch, flag_of, layout_options
from megatron_npu.tools.verify.sparse import sparse_options
from megatron_npu.training.arguments import OPTION_GROUPS, core_transformer_config_from_args, topology_from_args
from megatron_npu.training.flags.run import LogFlags, ScheduleFlags

MOST_RANKS = 8
STEPS = 2  # the second starts from the gathered weights and the cleared buffers of the first
_VOCABULARY, _EXPERTS, _EXPERT_WIDTH = 61, 8, 16  # a vocabulary that no TP divides
_SIZES = {"hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4, "seq_length": 32}
_LATENT_SIZES = {"kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
_DELTA_NET_SIZES: dict[str, float] = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "mamba_chunk_size": 6}
_DELTA_NET_SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_DELTA_NET_SIZES |= {"layernorm_epsilon": 1e-2}  # the norm of a head whose output is near 0 would magnify rounding
# At their real values, windows and caps would change nothing in a toy.
_WINDOWS_AND_CAPS = {"sliding_window": 5, "interleave_sliding_window": 5, "window_size": (4, 0)}
_WINDOWS_AND_CAPS |= {"attn_logit_softcapping": 1, "output_logit_softcapping": 2}
# The gradient jumps at the limit. Some of a toy's values pass this one, yet hardly any lies within rounding of it.
_WINDOWS_AND_CAPS |= {"activation_func_clamp_value": 3}
# Weights that make every term matter, and an epsilon that keeps Adam from magnifying the rounding of tiny gradients.
_TRAINING = {"train_iters": STEPS, "init_method_std": 0.15, "lr": 2e-3, "lr_decay_style": "constant", "adam_eps": 1e-3}
# Auxiliary losses at their real weights would be lost in the rounding of the main loss's gradient.
_LOSS_WEIGHTS = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.03}

_NOISE = "its random numbers depend on the layout"
_DROPPING = "which tokens are dropped depends on the layout"
_HALF = "the comparison is in fp32"
_SWITCHED_OFF = {
    **dict.fromkeys(("hidden_dropout", "attention_dropout", "moe_input_jitter_eps"), _NOISE),
    **dict.fromkeys(("moe_expert_capacity_factor", "moe_pad_expert_input_to_capacity"), _DROPPING),
    **dict.fromkeys(("bf16", "fp16", "reuse_fp32_param", "loss_scale", "o2_gradient", "o2_optimizer"), _HALF),
    "fp8": "8 bits would hide small faults; a second, coarser comparison runs in MXFP8",
}
_STAGING = (
    *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank", "num_layer_list"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage", "microbatch_group_size_per_vp_stage"),
)
# Beside the options that have an optimization level, these choose a way to the same result.
_NOT_PLAIN = (
    *("sequence_parallel", "use_distributed_optimizer", "moe_token_dispatcher_type", "moe_grouped_gemm"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules", "moe_tp_extend_ep"),
    "enable_recompute_layers_per_pp_rank",
    *("recompute_activations", "moe_layer_recompute", "use_multiparameter_pipeline_model_parallel"),
    *("variable_seq_lengths", "schedules_method", "moe_allgather_overlap_comm", "mla_mm_split"),
    *("context_parallel_algo", "cp_comm_type", "hierarchical_context_parallel_sizes", "ulysses_degree_in_cp"),
    *("cp_window_size", "use_cp_send_recv_overlap"),
    *("pad_to_seq_lengths", "dualpipev_dw_detach"),
)


@dataclasses.dataclass(frozen=True)
class Shrunk:
    layouts: list[Launch]  # which together hold every kind of parallelism
    serial: Launch
    shallow: Launch  # the serial launch with few layers and samples, for the slope check
    switched_off: dict[str, str]  # flag and reason

    def with_providers(self, **providers: Any) -> "Shrunk":
        serial, shallow, *layouts = (x.with_providers(**providers) for x in (self.serial, self.shallow, *self.layouts))
        return Shrunk(layouts, serial, shallow, self.switched_off)


def _small_layouts(real: Topology, most_cp: int = 2) -> list[Topology]:
    """Two ranks for each kind of parallelism. If all do not fit, one layout drops the pipeline and one the replicas."""
    tp, cp, dp, ep, etp, edp = (min(getattr(real, axis), 2) for axis in ("tp", "cp", "dp", "ep", "etp", "edp"))
    if most_cp > 2 and real.cp > 2:  # the replicas of the weights then come from context parallelism alone
        wide = Topology(max(tp * most_cp, etp * ep * edp), tp, 1, most_cp, ep, etp)
        return [wide, *_small_layouts(real)] if real.pp > 1 or dp > 1 else [wide]
    width = max(tp * cp * dp, etp * ep * edp)
    if real.pp == 1 or 2 * width <= MOST_RANKS:
        pp = min(real.pp, 3, MOST_RANKS // width)  # a middle stage too, if there is room
        return [Topology(width * pp, tp, pp, cp, ep, etp)]
    return [Topology(MOST_RANKS, tp, 1, cp, ep, etp), Topology(MOST_RANKS, tp, 2, cp, ep, etp)]


def _staging(args: argparse.Namespace, ranks: int) -> tuple[int, dict[str, Any]]:
    """The number of layers, and their stages' options. With two in a chunk, one can be recomputed and one not."""
    if ranks == 1:
        return 4 if args.noop_layers else 3, {}
    if args.schedules_method:
        listed = (1, 3, 2, 2, 2, 2)[: 2 * ranks] if args.num_layer_list else None
        return 4 * ranks, {"num_layer_list": listed}
    if args.num_layer_list:
        counts = (1, 3, 2)[:ranks]
        return sum(counts), {"num_layer_list": counts}
    chunks = 2 if args.virtual_pipeline_model_parallel_size else 1
    sizes = {"num_layers_in_first_pipeline_stage": chunks, "num_layers_in_last_pipeline_stage": 3 * chunks}
    options = {name: size for name, size in sizes.items() if getattr(args, name) is not None}
    layers = sum(options.values()) + 2 * chunks * (ranks - len(options))
    if chunks > 1:
        options["num_virtual_stages_per_pipeline_rank"] = chunks
        if (args.microbatch_group_size_per_vp_stage or 0) > args.pipeline_model_parallel_size:
            options["microbatch_group_size_per_vp_stage"] = 2 * ranks
    return layers, options


def _stages(args: argparse.Namespace, ranks: int) -> list[range]:
    layers, staging = _staging(args, ranks)
    is_v_shaped = bool(args.schedules_method) and ranks > 1
    placement = stage_placement(
        ranks, 2 if is_v_shaped else staging.get("num_virtual_stages_per_pipeline_rank"), is_v_shaped
    )
    ends = (staging.get(f"num_layers_in_{end}_pipeline_stage") for end in ("first", "last"))
    return placement.split_layers(layers, next(ends), next(ends), staging.get("num_layer_list"))


def _layer_options(args: argparse.Namespace, layers: int) -> Iterator[tuple[str, Any]]:
    yield "num_layers", layers
    noops = args.noop_layers or ()
    yield "noop_layers", (*[0] * (0 in noops), *[layers - 1] * any(noops)) or None
    if isinstance(args.window_attn_skip_freq, list):
        yield "window_attn_skip_freq", 2 if 0 in args.window_attn_skip_freq else None
    if any(delta_net_pattern(core_transformer_config_from_args(args))):  # the last layer has attention, for MTP
        real = layers - (0 in noops) - any(noops)
        yield from {**_DELTA_NET_SIZES, "linear_attention_freq": [n % 2 for n in reversed(range(real))]}.items()
    else:
        yield "linear_attention_freq", args.linear_attention_freq and 1
    yield "full_attention_interval", None
    if (args.first_k_dense_replace or 0) > 0:
        yield "first_k_dense_replace", 1 + (0 in noops)
    if isinstance(pattern := args.moe_layer_freq, list):
        yield "moe_layer_freq", [pattern[0], *(int(all(pattern) or index % 3 > 0) for index in range(1, layers))]
    else:
        yield "moe_layer_freq", min(pattern, 2)
    limits = {"recompute_num_layers": 2 if args.recompute_method == "uniform" else 1, "mtp_num_layers": 2}
    limits |= {"recompute_norm_num_layers": 1, "recompute_activation_function_num_layers": 1}
    for name, most in {**limits, "moe_zero_memory_num_layers": 1, "micro_batch_size": 2}.items():
        if getattr(args, name) is not None:
            yield name, min(getattr(args, name), most)


def _attention_options(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    share = 1.0 if args.rotary_percent == 1 else 0.5
    channels = 8 if (args.kv_channels or 0) * args.num_attention_heads == args.hidden_size else 16
    yield from {"rotary_percent": share, "partial_rotary_factor": None}.items()
    yield from ((name, value) for name, value in _WINDOWS_AND_CAPS.items() if getattr(args, name))
    if args.group_query_attention:
        groups = args.num_query_groups or 1
        yield "num_query_groups", 4 if groups == args.num_attention_heads else min(groups, 2)
    if args.multi_latent_attention:
        yield from {**_LATENT_SIZES, "q_lora_rank": args.q_lora_rank and 24, "kv_channels": None}.items()
    else:
        yield "kv_channels", channels
    if args.rope_scaling_type == "longrope":
        pairs = (_LATENT_SIZES["qk_pos_emb_head_dim"] if args.multi_latent_attention else int(channels * share)) // 2
        yield from ((name, (getattr(args, name) * pairs)[:pairs]) for name in ("long_factor", "short_factor"))
    # The scalings of RoPE read the longest sequence, and only a learned table grows with it.
    is_learned = args.position_embedding_type == "learned_absolute"
    yield "max_position_embeddings", None if is_learned else max(args.max_position_embeddings, _SIZES["seq_length"])


def _context_options(args: argparse.Namespace, methods: list[Method], layers: int) -> Iterator[tuple[str, Any]]:
    if args.fix_sub_seq_length > 0:
        yield "fix_sub_seq_length", 7
    if any(method.ulysses > 1 < method.ring for method in methods):
        yield from {"ulysses_degree_in_cp": 2, "hierarchical_context_parallel_sizes": None}.items()
    if any(method.sends_hops and method.ring > 1 for method in methods):  # which the toy's small ring would not
        yield "use_cp_send_recv_overlap", True
    if args.cp_window_size > 1:
        yield "cp_window_size", 2 if any(method.inner_ring for method in methods) else None
    if args.cp_comm_type:
        yield "cp_comm_type", list(dict.fromkeys(args.cp_comm_type))[:layers]


def _expert_options(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    if not args.num_moe_experts:
        return
    topk = min(args.moe_router_topk, 3)
    yield from {"num_moe_experts": _EXPERTS, "moe_ffn_hidden_size": _EXPERT_WIDTH, "moe_router_topk": topk}.items()
    if args.num_zero_experts:  # the router keeps its width, with which --fix-router does not depend on the layout
        yield from {"num_moe_experts": _EXPERTS // 2, "num_zero_experts": _EXPERTS // 2}.items()
    yield from ((name, weight) for name, weight in _LOSS_WEIGHTS.items() if getattr(args, name))
    if args.n_shared_experts or args.moe_shared_expert_intermediate_size:
        yield "n_shared_experts", args.n_shared_experts and 2
        yield "moe_shared_expert_intermediate_size", args.moe_shared_expert_intermediate_size and 2 * _EXPERT_WIDTH
    if args.moe_router_num_groups:
        chosen = args.moe_router_group_topk and min(args.moe_router_group_topk, 2)
        yield "moe_router_num_groups", 1 if args.moe_router_num_groups == 1 else 2 * (chosen or 1)
        yield "moe_router_group_topk", chosen
        yield "moe_router_group_score_topk", args.moe_router_group_score_topk and 2


def _chunking_options(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Buckets, overlap groups and loss chunks are cut by size, so at their real sizes a toy would have only one."""
    if args.overlap_grad_reduce or args.overlap_param_gather:
        yield "bucket_size", 4096
    if args.moe_alltoall_overlap_comm:
        yield "moe_overlap_groups", min(args.moe_overlap_groups or 3, 3)
    yield "offload_min_bytes", 0
    if args.loss_compute_mode == "chunk" or args.mtp_mem_efficient_logits:
        yield "loss_chunk_size", 12


def _tuning_options(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    if args.lora_target_modules:  # the toy lacks most layers, so a target in one stands for all
        targets = (re.sub(r"^(.*\.)?\d+\.", "", target) for target in args.lora_target_modules)
        yield from {"lora_target_modules": list(dict.fromkeys(targets)), "lora_r": 4, "lora_alpha": 8}.items()
    if args.stage == "dpo":  # a loss near 1, which is neither flat nor at the hinge's corner
        yield "dpo_beta", 0.5 if args.dpo_loss_type == "ipo" else 0.05
    if not args.pad_to_seq_lengths:
        yield "pad_to_multiple_of", min(args.pad_to_multiple_of, 8)


def _muon_options(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Each iteration magnifies fourfold the rounding of a gradient that lacks full rank."""
    if args.optimizer in ("muon", "dist_muon"):
        yield from {"muon_fp32_matmul_prec": "highest", "muon_num_ns_steps": min(args.muon_num_ns_steps, 2)}.items()


def _microbatches(args: argparse.Namespace, layout: Topology) -> int:
    """Enough to reach the steady state of the schedule."""
    return layout.pp * 2 if args.virtual_pipeline_model_parallel_size else layout.pp + 1


def _above_level(level: int) -> list[str]:
    return [field.name for field, spec in options_of(*OPTION_GROUPS) if spec.level > level]


def _plain(toy: Launch) -> Launch:
    return toy.without(*_above_level(0), *_NOT_PLAIN, *layout_options(Topology(1))).changed(optimization_level=0).on(1)


def _shallow(toy: Launch, args: argparse.Namespace, stages: int) -> Launch:
    options = dict(_layer_options(args, _staging(args, stages)[0]))
    options.update(sparse_options(args, _stages(args, stages), options["noop_layers"]))
    shallow = toy.changed(**options, global_batch_size=2 * options["micro_batch_size"], moe_router_bias_update_rate=0)
    if args.moe_aux_loss_coeff:  # slopes are coarser than a comparison of gradients
        shallow = shallow.changed(moe_aux_loss_coeff=1.0)
    return shallow


def shrink(launch: Launch, args: argparse.Namespace) -> Shrunk:
    """`args` are the checked settings of `launch`."""
    real = topology_from_args(args)
    if not args.num_moe_experts:
        real = dataclasses.replace(real, expert_tp=None)
    config = core_transformer_config_from_args(args)
    methods = [method_in_training(config, real.cp, layer) for layer in layers_with_own_method(config)]
    # On two ranks there is no hybrid, and nothing that a ring passes on. Ulysses would lack the heads for four.
    layouts = _small_layouts(real, 4 if all(method.ring > 1 for method in methods) else 2)
    layers, staging = _staging(args, layouts[-1].pp)
    options = dict(_layer_options(args, layers))
    batch = options["micro_batch_size"] * math.lcm(*(each.dp * _microbatches(args, each) for each in layouts))
    options.update(
        [*_attention_options(args), *_expert_options(args), *_chunking_options(args), *_tuning_options(args)]
    )
    options.update(_context_options(args, methods, layers))
    if args.fix_router:  # it counts a rank's own tokens, so each of CP's chunks must go round all experts evenly
        options["seq_length"] = length = max(_SIZES["seq_length"], 2 * layouts[0].cp * _EXPERTS)
        options["max_position_embeddings"] = (longest := options["max_position_embeddings"]) and max(longest, length)
    options.update(sparse_options(args, _stages(args, layouts[-1].pp), options["noop_layers"]))

    options.update(_muon_options(args))
    off = {name: reason for name, reason in _SWITCHED_OFF.items() if getattr(args, name)}
    if args.muon_tp_mode == "blockwise":
        off["muon_tp_mode"] = "the blocks depend on the layout"
    if args.fix_router and args.stage:
        off["fix_router"] = "with padding, its choice of experts depends on the layout"
    unrelated = ["padded_vocab_size", "min_lr", "perform_initialization", "eval_interval"]
    if all(method.ring == 1 for method in methods):  # or the toy, which has no dropout, would run another method
        unrelated += ["context_parallel_algo"]
        options["cp_comm_type"] = None
    unrelated += ["train_samples", "rampup_batch_size"]
    unrelated += [] if args.schedules_method else ["schedules_method"]  # it might run on the toy
    unrelated += _above_level(args.optimization_level)  # off already, yet the rules would still read their flags
    toy = launch.detached(_VOCABULARY).without(*fields_by_name(ScheduleFlags, LogFlags), *unrelated, *_STAGING, *off)
    toy = toy.changed(**_SIZES | options, **_TRAINING, global_batch_size=batch, make_vocab_size_divisible_by=1)
    toy = toy.changed(hidden_dropout=0, attention_dropout=0, eval_iters=0, num_workers=0)
    return Shrunk(
        [
            toy.changed(**layout_options(each), **(staging if each.pp > 1 else {})).on(each.world_size)
            for each in layouts
        ],
        _plain(toy),
        # A user's code may single out one of the toy's layers, so it gets them all.
        _plain(_shallow(toy, args, layouts[-1].pp if launch.has_users_layers(args) else 1)),
        {flag_of(name): reason for name, reason in off.items()},
    )
