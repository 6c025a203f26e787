"""The options of LongCat's two blocks, the shortcut layer and zero experts, and the rules for them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.transformer.delta_net_options import delta_net_pattern
from megatron_npu.options import flag_of_name, option

# The layer has no norms after its sublayers. Its attentions share a layer number, so key choices would clash.
_NOT_IN_SHORTCUTS = ("norm_after_sublayers", "enable_dsa_indexer")


@dataclasses.dataclass(kw_only=True)
class ShortcutOptions:
    """Fields of TransformerConfig."""

    moe_shortcut: bool = option(
        False, "LongCat's layer: two attentions and two dense MLPs, and an MoE that runs beside the last three."
    )
    num_zero_experts: int | None = option(
        None, "Extra experts that a token may choose, which return their input and cost nothing.", least=0
    )


def zero_expert_count(options: Any) -> int:
    """`options` is a config, the flags or a kind of block."""
    return (options.our_view() if hasattr(options, "our_view") else options).num_zero_experts or 0


def router_width(options: Any) -> int:
    """The number of experts that a router chooses among, real and zero ones together."""
    return (options.num_moe_experts or 0) + zero_expert_count(options)


def rows_per_token(options: Any) -> float:
    """How many of a token's choices are real experts, if the router spreads its choices evenly."""
    return options.moe_router_topk * (options.num_moe_experts or 0) / max(router_width(options), 1)


def shortcut_problems(config: Any) -> Iterator[str]:
    if config.num_zero_experts and not config.num_moe_experts:
        yield "--num-zero-experts needs --num-experts; set that too"
    if config.num_zero_experts and config.moe_router_group_topk:
        yield "--num-zero-experts cannot be combined with --moe-router-group-topk, as they are in no group; drop one"
    if not config.moe_shortcut:
        return
    layer = "the shortcut layer (--moe-shortcut, or the spec longcat)"
    if not config.num_moe_experts:
        yield f"{layer} needs --num-experts; set that"
    elif config.moe_layer_freq not in (1, -1) or (config.features.first_k_dense_replace or 0) > 0:
        yield f"{layer} always has experts; drop --moe-layer-freq and --first-k-dense-replace"
    if not config.multi_latent_attention:
        yield f"{layer} needs --multi-latent-attention; set that"
    for name in _NOT_IN_SHORTCUTS:
        if getattr(config, name, None):
            yield f"{layer} cannot be combined with {flag_of_name(name)}; drop one of them"
    if any(delta_net_pattern(config)):  # the cache keeps one state for each layer
        yield f"{layer} cannot have DeltaNet; drop --full-attention-interval and --linear-attention-freq"
    if config.features.use_ascend_mc2 and config.expert_model_parallel_size > 1:
        yield f"{layer} runs its dense linears beside the experts' transfers, which MC2 cannot; drop --use-ascend-mc2"
    if config.moe_shared_expert_intermediate_size:
        yield f"{layer} has its dense MLPs in place of a shared expert; drop the shared expert's flags"
