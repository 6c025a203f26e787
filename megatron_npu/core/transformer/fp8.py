"""The options of training in MXFP8, and what they need of the model's widths."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.mxfp8 import BLOCK, FORMATS, cut_block_problems, how_computed
from megatron_npu.core.transformer.layer_pattern import real_layers
from megatron_npu.options import run_option

RECIPE = "mxfp8"
_FORMATS = ("e4m3", "hybrid")


@dataclasses.dataclass(kw_only=True)
class Fp8Options:
    """Fields of TransformerConfig. Weights stay as they are, so each of these may change on resuming."""

    fp8: str | None = run_option(
        None, "Multiply in 8 bits: e4m3, or hybrid, whose gradients are in e5m2.", flags=["--fp8-format"]
    )
    fp8_recipe: str | None = run_option("delayed", "How FP8 is scaled. Only mxfp8 is supported, and it must be given.")
    fp8_wgrad: bool = run_option(True, "Compute the weight gradients from unquantised factors.")
    use_gmm_fp8: bool = run_option(True, "Leave the routed experts unquantised.")
    fp8_reuse_quantized_weight: bool = run_option(False, "Quantise each weight once a step, as is the default.")
    fp8_requantize_weights: bool = run_option(False, "Keep no quantised copies: quantise a weight for each product.")
    first_last_layers_bf16: bool = run_option(False, "Leave the first and the last layers unquantised.")
    num_layers_at_start_in_bf16: int = run_option(1, "How many first layers --first-last-layers-bf16 covers.", least=0)
    num_layers_at_end_in_bf16: int = run_option(1, "How many last layers --first-last-layers-bf16 covers.", least=0)


def unquantized_layers(config: Any) -> list[int]:
    """The global indices of the first and last layers. No-op layers do not count, as they only pad a layout."""
    if not (config.fp8 and config.first_last_layers_bf16):
        return []
    real = real_layers(config)
    return sorted({*real[: config.num_layers_at_start_in_bf16], *real[::-1][: config.num_layers_at_end_in_bf16]})


def recipe_problem(recipe: str | None) -> str:
    default = ", the default," if recipe == Fp8Options.fp8_recipe else ""
    return f"--fp8-recipe {recipe}{default} is not supported; give --fp8-recipe {RECIPE}, or train in --bf16"


def _split_widths(config: Any) -> Iterator[tuple[str, int]]:
    """The widths that TP splits in the standard layers. Each is the inner axis of a forward or backward matmul."""
    heads = config.num_attention_heads
    if config.multi_latent_attention and hasattr(config, "v_head_dim"):
        yield "the queries", heads * (config.qk_head_dim + config.qk_pos_emb_head_dim)
        yield "the keys and values", heads * (config.qk_head_dim + config.v_head_dim)
        yield "attention's output", heads * config.v_head_dim
    else:
        gates = heads * config.attention_output_gate
        yield "the queries, keys and values", (heads + gates + 2 * config.num_query_groups) * config.kv_channels
        yield "attention's output", heads * config.kv_channels
    if config.has_dense_mlps:
        yield "--ffn-hidden-size", config.ffn_hidden_size
    yield "the shared expert", config.moe_shared_expert_intermediate_size or 0
    if config.mtp_num_layers:
        yield "MTP's projection to --hidden-size", config.hidden_size


def _block_problems(config: Any) -> Iterator[str]:
    """The layers check this too, but a pipeline stage builds only some of them, and every rank must refuse."""
    for what, width in _split_widths(config):
        yield from cut_block_problems(what, width, config.tensor_model_parallel_size)
    if config.num_moe_experts and config.use_gmm_fp8 and not config.features.moe_tp_extend_ep:
        width, ranks = config.moe_ffn_hidden_size, config.expert_tensor_parallel_size
        yield from cut_block_problems("--moe-ffn-hidden-size", width, ranks)
    if config.multi_latent_attention and getattr(config, "mla_mm_split", False):
        parts = config.qk_head_dim, config.v_head_dim, config.qk_pos_emb_head_dim if config.q_lora_rank else 0
        if config.qk_head_dim and any(width % BLOCK for width in parts):
            yield (
                f"--mla-mm-split would cut MXFP8's blocks of {BLOCK} within a head, and so change the result; drop it, "
                f"or make --qk-head-dim, --qk-pos-emb-head-dim and --v-head-dim multiples of {BLOCK}"
            )


def fp8_problems(config: Any) -> Iterator[str]:
    if not config.fp8:
        return
    if config.fp8 not in _FORMATS:
        yield f"--fp8-format {config.fp8} is not supported; use {' or '.join(_FORMATS)}"
    if config.fp8_recipe != RECIPE:
        yield recipe_problem(config.fp8_recipe)
        return
    if config.fp8_reuse_quantized_weight and config.fp8_requantize_weights:
        yield "--fp8-reuse-quantized-weight cannot be combined with --fp8-requantize-weights; drop one of them"
    yield from _block_problems(config)


def describe_fp8(config: Any) -> str:
    """For the summary at start-up."""
    layers = ", ".join(map(str, unquantized_layers(config)))
    plain = {
        "the output layer": True,
        "the indexer": getattr(config.our_view(), "enable_dsa_indexer", False),
        "the router": config.num_moe_experts,
        "the routed experts": config.num_moe_experts and not config.use_gmm_fp8,
        "weight gradients": not config.fp8_wgrad,
        f"layers {layers}": layers,
    }
    how = how_computed(choose_kernels().in_mxfp8(FORMATS[config.fp8.upper()]).dense)
    when = "for each product" if config.fp8_requantize_weights else "once a step"
    return (
        f"MXFP8 ({config.fp8}) in the layers' linears, {how}; weights are quantised {when}; "
        f"not quantised: {', '.join(part for part, is_plain in plain.items() if is_plain)}"
    )
