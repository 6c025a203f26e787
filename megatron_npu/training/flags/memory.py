"""What start-up says about flags for recompute and offload that have nothing to act on in a launch."""

import argparse

from megatron_npu.core.features import SWAP_MODULES, swapped_modules
from megatron_npu.options import flag_of_name
from megatron_npu.training.flags.layer_spec import names_custom_spec

MEMORY_OPTIONS = (
    *("swap_attention", "swap_modules", "swap_layer_input", "offload_min_bytes", "offload_modules"),
    *("fine_grained_activation_offloading", "recompute_norm", "recompute_norm_num_layers", "recompute_in_advance"),
    *("recompute_in_bubble", "recompute_activation_function_num_layers", "enable_recompute_layers_per_pp_rank"),
)


def note_idle_memory_flags(args: argparse.Namespace) -> None:
    granularity, counts_mlps = args.recompute_granularity, args.swap_attention and args.recompute_num_layers
    is_pipelined, has_chunks = args.pipeline_model_parallel_size > 1, args.virtual_pipeline_model_parallel_size
    recomputes = granularity or counts_mlps or args.moe_layer_recompute or args.recompute_mla_up_proj
    needs = {
        "swap_modules": (args.swap_attention, "--swap-attention"),
        "swap_layer_input": (granularity == "full", "--recompute-granularity full"),
        "mla_swap_core_attn_out": (args.multi_latent_attention, "--multi-latent-attention"),
        "recompute_norm_num_layers": (args.recompute_norm, "--recompute-norm"),
        "recompute_activation_function_num_layers": (
            args.recompute_activation_function,
            "--recompute-activation-function",
        ),
        "recompute_in_advance": (
            is_pipelined and (recomputes or args.recompute_in_bubble),
            "a pipeline, and something that is recomputed",
        ),
        "recompute_in_bubble": (has_chunks or (is_pipelined and recomputes), "virtual stages"),
    }
    for name, (is_met, need) in needs.items():
        if getattr(args, name) not in (None, False) and not is_met:
            args.notices.append(f"{flag_of_name(name)} does nothing without {need}")
    if args.recompute_in_bubble and is_pipelined and recomputes and (granularity == "full" or not has_chunks):
        args.notices.append("--recompute-in-bubble runs as --recompute-in-advance: this launch has no passes to drop")
    if args.swap_attention and (unknown := [name for name in swapped_modules(args) if name not in SWAP_MODULES]):
        args.notices.append(
            f"--swap-modules has {', '.join(unknown)}, which no layer has; use {', '.join(SWAP_MODULES)}"
        )
    if names_custom_spec(args) and (args.swap_attention or args.offload_modules or args.recompute_norm):
        args.notices.append(
            "offload and --recompute-norm act on a layer of --spec only if it calls TransformerLayer.forward, or names "
            "its own parts"
        )
