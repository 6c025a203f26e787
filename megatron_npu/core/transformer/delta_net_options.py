"""The options of gated DeltaNet, which layers they give it to, and the rules between them and other settings."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from megatron_npu.core.ops.mxfp8 import cut_block_problems
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.transformer.layer_pattern import layer_pattern, real_layers
from megatron_npu.errors import ConfigError
from megatron_npu.options import flag_of_name, option, run_option

_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")


@dataclasses.dataclass(kw_only=True)
class DeltaNetOptions:
    """Fields of TransformerConfig. The two that choose the layers do not count no-op layers."""

    full_attention_interval: int = option(
        0, "Every n-th layer has softmax attention, and the others gated DeltaNet. 0 means no DeltaNet.", least=0
    )
    linear_attention_freq: int | list[int] | None = option(
        None, "Megatron's --full-attention-interval, or a list with a 1 for each DeltaNet layer.", parse=layer_pattern
    )
    linear_attention_type: Literal["gated_delta_net", "dsa"] | None = run_option(
        None,
        "Megatron's name for the layers that --linear-attention-freq chooses. For dsa, use --enable-dsa-indexer.",
        flags=["--experimental-attention-variant", "--linear-attention-type"],
    )
    linear_num_key_heads: int = option(16, "DeltaNet's query and key heads.", least=0, most=2**12)
    linear_num_value_heads: int = option(32, "DeltaNet's value heads.", least=0, most=2**12)
    linear_key_head_dim: int = option(128, "Width of a query or key head in DeltaNet.", least=0, most=2**12)
    linear_value_head_dim: int = option(128, "Width of a value head in DeltaNet.", least=0, most=2**12)
    linear_conv_kernel_dim: int = option(
        4,
        "Tokens that DeltaNet's convolution sees.",
        flags=["--linear-conv-kernel-dim", "--mamba-d-conv"],
        least=1,
        most=64,
    )
    mamba_chunk_size: int = run_option(64, "Tokens between two updates of DeltaNet's state.", least=1, most=2**12)


def is_delta_net_layer(options: Any, number: int) -> bool:
    """`number` counts from 0. It also takes a list that is too short, which the config's own check reports."""
    pattern = options.linear_attention_freq or options.full_attention_interval or 1
    return any(pattern[number : number + 1]) if isinstance(pattern, list) else (number + 1) % pattern != 0


def delta_net_pattern(config: Any, slots: int | None = None) -> list[int]:
    """A 1 for each DeltaNet layer and a 0 for each attention layer. `slots` stops it before that global index."""
    count = sum(slots is None or index < slots for index in real_layers(config))
    ours = config.our_view()
    return [int(is_delta_net_layer(ours, number)) for number in range(count)]


def require_softmax_layer(config: Any, layer_number: int) -> None:
    """Refuses a spec that builds attention where the options ask for DeltaNet. `layer_number` counts from 1."""
    has_delta_net = config.linear_attention_freq or config.full_attention_interval
    if has_delta_net and delta_net_pattern(config, layer_number)[-1:] == [1]:
        raise ConfigError(
            f"the options give layer {layer_number} DeltaNet, and its spec gives it attention; build the model from "
            "get_gpt_decoder_block_spec, without a --spec of your own"
        )


def _pattern_problems(config: Any, pattern: list[int]) -> Iterator[str]:
    given, interval = config.linear_attention_freq, config.full_attention_interval
    if config.linear_attention_type == "dsa":  # Megatron sizes and trains its indexer by flags that we lack
        yield (
            "--experimental-attention-variant dsa is not supported; for sparse attention use --enable-dsa-indexer, "
            "with --index-topk, --index-n-heads, --index-head-dim and --indexer-loss-coeff"
        )
    elif given is None:
        if config.linear_attention_type and not interval:
            yield "--experimental-attention-variant gated_delta_net needs --linear-attention-freq; set that too"
    elif given != pattern if isinstance(given, list) else given < 1:
        yield f"--linear-attention-freq is {given}; give a number above 0, or {len(pattern)} zeros and ones"
    elif interval and pattern != [int((number + 1) % interval != 0) for number in range(len(pattern))]:
        yield f"--full-attention-interval {interval} contradicts --linear-attention-freq {given}; drop one of them"


def delta_net_problems(config: Any) -> Iterator[str]:
    yield from _pattern_problems(config, pattern := delta_net_pattern(config))
    if not any(pattern):
        return
    if zeros := [flag_of_name(name) for name in _SIZES if not getattr(config, name)]:
        yield f"the DeltaNet layers need {', '.join(zeros)} above 0; give their sizes"
        return
    keys, tp = ("--linear-num-key-heads", config.linear_num_key_heads), config.tensor_model_parallel_size
    yield from divisibility_problems("--linear-num-value-heads", config.linear_num_value_heads, *keys)
    yield from divisibility_problems(*keys, "--tensor-model-parallel-size", tp)
    if config.mtp_num_layers and pattern[-1]:
        yield (
            "--mtp-num-layers copies the last layer, which must have softmax attention; "
            "make --full-attention-interval divide the number of layers"
        )
    if config.fp8:
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        projected = 2 * (config.linear_num_key_heads * config.linear_key_head_dim + heads * (size + 1))
        yield from cut_block_problems("DeltaNet's projection", projected, tp)
        yield from cut_block_problems("DeltaNet's output", heads * size, tp)
