"""The options of windows, sinks, gates, caps and norms, in which families of models differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from megatron_npu.core.transformer.layer_pattern import layer_pattern, real_layers
from megatron_npu.options import fields_by_name, flags_of, option, run_option

# Each way to ask for a window. `window_of` reads them all.
WINDOW_OPTIONS = ("sliding_window", "interleave_sliding_window", "window_size", "window_attn_skip_freq")
_NOT_FOR_LATENTS = (
    *WINDOW_OPTIONS,
    *("softmax_type", "attention_output_gate", "query_pre_attn_scalar", "attn_logit_softcapping"),
    *("qk_norm_over_all_heads", "rotary_interleaved"),
)


def keys_before_and_after(text: str) -> tuple[int, int]:
    before, after = map(int, text.strip("()[] ").split(","))
    return before, after


def cap(text: str) -> float | None:
    """Scripts write 0 for no cap."""
    return float(text) or None


@dataclasses.dataclass(kw_only=True)
class LayerOptions:
    """Fields of TransformerConfig."""

    sliding_window: int | None = option(None, "A query sees only this many keys, its own included.", least=1)
    interleave_sliding_window: int | None = option(
        None, "A sliding window of this many keys, only in layers 0, 2, 4 and so on.", least=0
    )
    window_size: tuple[int, int] | None = option(
        None, "Megatron's form of a window of w keys, written w-1,0.", parse=keys_before_and_after
    )
    window_attn_skip_freq: int | list[int] | None = option(
        None, "Every n-th layer has no window, or those with a 0 in a list such as [1,0]*12.", parse=layer_pattern
    )
    softmax_type: Literal["vanilla", "learnable"] = option(
        "vanilla", "With learnable, each head has a sink: a logit that joins its softmax and has no value."
    )
    attention_output_gate: bool = option(False, "Multiply attention's output by the sigmoid of a projection.")
    query_pre_attn_scalar: int | None = option(
        None, "Divide attention's scores by the square root of this. Default: --kv-channels.", least=1
    )
    attn_logit_softcapping: float | None = option(
        None, "Soft-cap attention: with a cap c, each score s becomes c tanh(s / c).", parse=cap, least=0
    )
    output_logit_softcapping: float | None = option(
        None, "Soft-cap the logits: with a cap c, each logit z becomes c tanh(z / c).", parse=cap, least=0
    )
    rotary_interleaved: bool = option(
        False, "RoPE pairs each channel with its neighbour.", flags=["--rotary-interleaved", "--use-glm-rope"]
    )
    layernorm_zero_centered_gamma: bool = option(
        False,
        "The gain of every norm is 1 + its weight, which starts at 0.",
        flags=["--apply-layernorm-1p", "--add-rmsnorm-offset"],
    )
    rmsnorm_weight_in_fp32: bool = run_option(False, "Changes nothing: RMSNorm always applies its gain in fp32.")
    norm_after_sublayers: bool = option(
        False, "Also normalise the outputs of attention and the MLP, before the residual is added."
    )
    qk_norm_over_all_heads: bool = option(
        False, "With --qk-layernorm, one norm spans all query heads and another all key heads."
    )
    input_embeds_norm: bool = option(False, "Multiply the embeddings by the square root of --hidden-size.")


def window_of(options: Any, number: int) -> int | None:
    """The keys that a query sees in a layer, or None for all. `number` counts from 0, without no-op layers.

    The options need not have been validated.
    """
    if options.interleave_sliding_window:
        return None if number % 2 else options.interleave_sliding_window
    window = options.window_size[0] + 1 if options.window_size else options.sliding_window
    if isinstance(pattern := options.window_attn_skip_freq, list):
        return window if any(pattern[number : number + 1]) else None
    return None if pattern and (number + 1) % pattern == 0 else window or None


def window_at(config: Any, index: int) -> int | None:
    """`window_of` for a global layer index, which counts no-op layers too. MTP layers are like the last layer."""
    count = sum(real <= index for real in real_layers(config))
    return window_of(config, max(count - 1, 0))


def _window_problems(config: Any) -> Iterator[str]:
    size, alternating = config.window_size, config.interleave_sliding_window
    widths = {"--sliding-window": config.sliding_window, "--interleave-sliding-window": alternating}
    widths = {flag: width for flag, width in (widths | {"--window-size": size and size[0] + 1}).items() if width}
    if len(set(widths.values())) > 1:
        yield f"{' and '.join(widths)} give windows of different widths; keep one of them"
    if size and (size[0] < 0 or size[1] != 0):
        yield f"--window-size is {size[0]},{size[1]}; attention is causal, so write w-1,0 for a window of w keys"
    if (pattern := config.window_attn_skip_freq) is None:
        return
    if not (config.sliding_window or config.window_size):
        yield "--window-attn-skip-freq needs --sliding-window or --window-size; give one of them too"
    layers = len(real_layers(config))
    if (len(pattern) != layers or set(pattern) - {0, 1}) if isinstance(pattern, list) else pattern < 1:
        yield (
            f"--window-attn-skip-freq is {pattern}; give a number above 0, or {layers} zeros and ones, one for each "
            "layer that is not a no-op layer"
        )
    elif alternating and pattern not in (2, [1 - number % 2 for number in range(layers)]):
        yield "--window-attn-skip-freq and --interleave-sliding-window choose different layers; keep one of them"


def layer_problems(config: Any) -> Iterator[str]:
    yield from _window_problems(config)
    if config.multi_latent_attention:
        for field in map(fields_by_name(LayerOptions).get, _NOT_FOR_LATENTS):
            if field and (getattr(config, field.name) or field.default) != field.default:
                yield f"{flags_of(field)[0]} cannot be combined with --multi-latent-attention; drop one of them"
    if config.query_pre_attn_scalar and config.softmax_scale:
        yield "query_pre_attn_scalar and softmax_scale both scale attention's scores; keep one of them"
    if config.qk_norm_over_all_heads and not (config.qk_layernorm and config.normalization == "RMSNorm"):
        yield "--qk-norm-over-all-heads needs --qk-layernorm and --normalization RMSNorm; set those"
