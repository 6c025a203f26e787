"""The options of sparse attention, which layers choose their own keys, and the rules between those settings."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.transformer.delta_net_options import delta_net_pattern
from megatron_npu.core.transformer.layer_pattern import real_layers
from megatron_npu.errors import ConfigError
from megatron_npu.options import option, run_option

CHOOSES, SHARES = "F", "S"  # the letters of a pattern: a full layer and a shared one
KERNEL_FEATURES = ("use_fused_lightning_indexer", "use_sparse_flash_attn", "use_fused_lightning_indexer_loss")


@dataclasses.dataclass(kw_only=True)
class SparseOptions:
    """Fields of MLATransformerConfig."""

    enable_dsa_indexer: bool = option(False, "Sparse attention: an indexer chooses the keys that each query sees.")
    index_topk: int = option(2048, "Keys that the indexer chooses for a query.", least=1, most=2**20)
    index_n_heads: int = option(64, "Heads of the indexer.", least=1, most=2**12)
    index_head_dim: int = option(128, "Channels of one of the indexer's heads.", least=2, most=2**12)
    apply_rope_no_in_complex: bool = option(
        False, "The indexer's RoPE pairs neighbouring channels, instead of j with j + r/2."
    )
    index_topk_freq: int = option(1, "Only every n-th layer has an indexer; those after it reuse its choice.", least=1)
    index_skip_topk_offset: int = option(
        2, "The first this many layers have an indexer, whatever --index-topk-freq is.", least=0
    )
    index_topk_pattern: str | None = option(
        None, "Replaces --index-topk-freq: for each layer F if it has an indexer, and S if it reuses the last choice."
    )
    index_share_for_mtp_iteration: bool = run_option(False, "Later MTP layers reuse the first one's choice of keys.")
    indexer_loss_coeff: float = run_option(1.0, "Weight of the loss that trains the indexer. 0 freezes it.", least=0)
    use_sparse_c8_indexer: bool = option(True, "The indexer never applies the Hadamard rotation.", inert=True)
    init_norm_weight_in_fp32: bool = option(False, "Only the optimizer holds the norms' weights in fp32.", inert=True)


def has_indexer(options: Any, number: int) -> bool:
    """`number` counts the decoder's layers from 0, without no-op layers."""
    if options.index_topk_pattern is not None:
        return options.index_topk_pattern[number : number + 1] != SHARES
    return max(number + 1 - options.index_skip_topk_offset, 0) % max(options.index_topk_freq, 1) == 0


def choosers(config: Any) -> dict[int, int]:
    """Maps each layer to the layer whose indexer chooses its keys, by global index. MTP layers come last."""
    found, latest = {}, -1
    for number, index in enumerate(real_layers(config)):
        found[index] = latest = index if has_indexer(config, number) else latest
    for index in range(config.num_layers, config.num_layers + (config.mtp_num_layers or 0)):
        found[index] = config.num_layers if config.index_share_for_mtp_iteration else index
    return found


def _sharing_problems(config: Any) -> Iterator[str]:
    pattern, found = config.index_topk_pattern, choosers(config)
    count = sum(index < config.num_layers for index in found)
    if pattern is not None and (len(pattern) != count or set(pattern) - {CHOOSES, SHARES}):
        yield f"--index-topk-pattern is {pattern!r}; give one F or S for each of the {count} layers"
        return
    if any(delta_net_pattern(config)) and not all(has_indexer(config, number) for number in range(count)):
        yield (
            "layers cannot share a choice of keys in a model with DeltaNet layers, which make none; "
            "drop --index-topk-freq and --index-topk-pattern"
        )
        return
    if -1 in found.values():
        fix = "start --index-topk-pattern with F" if pattern else "set --index-skip-topk-offset to 1 or more"
        yield f"the first layer has no earlier one whose choice of keys it could reuse; {fix}"
        return
    try:
        stages = config.layers_by_stage(config.stage_placement())
    except ConfigError:  # the config reports that itself
        return
    crossing = (index for stage in stages for index in stage if found.get(index, index) < stage.start)
    if (index := next(crossing, None)) is not None:
        starts = [str(layer) for layer, chooser in found.items() if layer == chooser < config.num_layers]
        yield (
            f"layer {index} reuses the keys that layer {found[index]} chooses ("
            f"{'--index-topk-pattern' if pattern else '--index-topk-freq'}), and that is on another pipeline stage; "
            f"use --num-layer-list to begin each stage with one of the layers {', '.join(starts)}, counted from 0"
        )


def sparse_problems(config: Any) -> Iterator[str]:
    if not config.enable_dsa_indexer:
        return
    if not config.multi_latent_attention or config.q_lora_rank is None:
        yield "--enable-dsa-indexer needs --multi-latent-attention and --q-lora-rank; set those too"
    if config.index_head_dim < config.qk_pos_emb_head_dim:
        yield (
            f"--index-head-dim {config.index_head_dim} is less than the --qk-pos-emb-head-dim "
            f"{config.qk_pos_emb_head_dim} channels that RoPE rotates; raise it"
        )
    if config.attention_dropout:
        yield "sparse attention (--enable-dsa-indexer) has no dropout; set --attention-dropout 0"
    yield from _sharing_problems(config)
