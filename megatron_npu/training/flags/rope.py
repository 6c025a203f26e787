"""The flags of rotary positions. MindSpeed-LLM's spellings are the ones in effect; Megatron's are translated."""

import argparse
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from megatron_npu.core.transformer.rotary_embedding import (
    Llama3Scaling,
    LongRopeScaling,
    RopeScaling,
    YarnScaling,
    yarn_gain,
)
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import fields_by_name, flags_of, option

ORIGINAL_LENGTH = "rope_scaling_original_max_position_embeddings"
ROUNDS_YARN = "yarn_correction_range_round_to_int"
# The options that each type of scaling reads.
SCALING_OPTIONS = {
    "llama3": ("rope_scaling_factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (
        *("rope_scaling_factor", ORIGINAL_LENGTH, "beta_fast", "beta_slow"),
        *("rope_scaling_mscale", "rope_scaling_mscale_all_dim", ROUNDS_YARN),
    ),
    "longrope": (ORIGINAL_LENGTH, "long_factor", "short_factor", "long_mscale", "short_mscale"),
}
ALL_SCALING_OPTIONS = tuple(dict.fromkeys(name for names in SCALING_OPTIONS.values() for name in names))
# Training for a longer context changes these on purpose.
REACH_OPTIONS = ("rotary_base", "rotary_seq_len_interpolation_factor", "rope_scaling_type", *ALL_SCALING_OPTIONS)


def positive_numbers(text: str) -> tuple[float, ...]:
    """Read `1.0,2.5`."""
    numbers = tuple(map(float, text.split(",")))
    if not all(0 < number < math.inf for number in numbers):
        raise ValueError(text)
    return numbers


@dataclasses.dataclass
class RopeFlags:
    rotary_base: float = option(10000, "RoPE frequency j is base^(-2j/d).", above=0)
    rotary_percent: float = option(1.0, "The share of each head's channels that RoPE rotates.", least=0, most=1)
    partial_rotary_factor: float = option(0.0, "Above 0, the same as --rotary-percent.", least=0, most=1)
    rotary_seq_len_interpolation_factor: float | None = option(None, "Divides the positions of RoPE.", above=0)
    rope_scaling_type: Literal["llama3", "yarn", "longrope"] | None = option(
        None, "Scale down RoPE's low frequencies, for longer sequences."
    )
    rope_scaling_factor: float = option(8.0, "What the scaled frequencies are divided by.", above=0)

    use_rope_scaling: bool = option(False, "The same as --rope-scaling-type llama3.")
    original_max_position_embeddings: float = option(8192, "llama3: the longest sequence before scaling, L.", above=0)
    low_freq_factor: float = option(1.0, "llama3: wavelengths above L / this are scaled in full.", above=0)
    high_freq_factor: float = option(4.0, "llama3: wavelengths below L / this are not scaled.", above=0)

    rope_scaling_original_max_position_embeddings: int | None = option(
        None, "yarn and longrope: the longest sequence before scaling.", least=2
    )
    beta_fast: float = option(
        32, "yarn: pairs with this many rotations in the original length are not scaled.", above=0
    )
    beta_slow: float = option(
        1, "yarn: pairs with this few rotations in the original length are scaled in full.", above=0
    )
    yarn_correction_range_round_to_int: bool = option(True, "yarn: do not round the ends of the blend to whole pairs.")
    rope_scaling_mscale: float = option(1.0, "yarn: cos and sin are multiplied by 1 + 0.1 x this x ln(factor).")
    rope_scaling_mscale_all_dim: float = option(
        0.0, "yarn: 1 + 0.1 x this x ln(factor) divides cos and sin; its square scales MLA's scores.", least=0
    )

    rope_type: Literal["rope", "yarn"] | None = option(None, "Megatron's choice for MLA. Default: by the factor.")
    rotary_scaling_factor: float = option(1.0, "Megatron's YaRN for MLA, from --max-position-embeddings on.", least=1)
    mscale: float = option(1.0, "Megatron's YaRN: its gain multiplies cos and sin, and its square the scores.", least=0)
    mscale_all_dim: float = option(1.0, "Megatron's YaRN: its gain divides cos and sin.", least=0)

    long_factor: Sequence[float] | None = option(
        None, "longrope: each pair's divisor, if --seq-length is above the original length.", parse=positive_numbers
    )
    short_factor: Sequence[float] | None = option(
        None, "longrope: each pair's divisor, if --seq-length is within the original length.", parse=positive_numbers
    )
    long_mscale: float | None = option(None, "longrope: multiplies cos and sin, with --long-factor.", above=0)
    short_mscale: float | None = option(None, "longrope: multiplies cos and sin, with --short-factor.", above=0)
    longrope_freqs_type: Literal["mul", "outer"] = option("mul", "The choices differ only in rounding.", inert=True)


_FIELDS = fields_by_name(RopeFlags)
_MEGATRON_YARN = ("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim")
SPELLINGS = ("partial_rotary_factor", "use_rope_scaling", *_MEGATRON_YARN)  # those that `rope_translations` reads


def _flag(name: str) -> str:
    return flags_of(_FIELDS[name])[0]


def mscale_for_gain(factor: float, gain: float) -> float:
    """The inverse of `yarn_gain`, for a factor above 1."""
    return round((gain - 1) / (0.1 * math.log(factor)), 12)


def rope_translations(args: argparse.Namespace) -> dict[str, Any]:
    """The options that other spellings translate to. `args` may be unvalidated, an older run's, or Megatron's."""
    values: dict[str, Any] = {name: field.default for name, field in _FIELDS.items()}
    values["multi_latent_attention"] = False
    values |= {name: value for name, value in vars(args).items() if value is not None}
    kind, longest = values["rope_scaling_type"], values.get("max_position_embeddings") or values.get("seq_length")
    found: dict[str, Any] = {"rotary_percent": share} if (share := values["partial_rotary_factor"]) else {}
    if kind is None and values["multi_latent_attention"] and (factor := values["rotary_scaling_factor"]) > 1:
        # Megatron scales the scores by mscale's gain, which is mscale_all_dim's job among the options in effect.
        gain = yarn_gain(factor, values["mscale"]) ** 2 / yarn_gain(factor, values["mscale_all_dim"])
        found.update({"rope_scaling_type": "yarn", "rope_scaling_factor": factor, ORIGINAL_LENGTH: longest})
        found.update(rope_scaling_mscale=mscale_for_gain(factor, gain), rope_scaling_mscale_all_dim=values["mscale"])
        found.update({name: values[name] for name in ("beta_fast", "beta_slow")})
    elif kind is None and values["use_rope_scaling"]:
        found.update({name: values[name] for name in SCALING_OPTIONS["llama3"]}, rope_scaling_type="llama3")
    elif kind == "yarn" and not values["multi_latent_attention"] and longest and values[ORIGINAL_LENGTH]:
        found["rope_scaling_factor"] = longest / values[ORIGINAL_LENGTH]
    return found


def with_one_rope_spelling(args: argparse.Namespace) -> argparse.Namespace:
    defaults = {name: field.default for name, field in _FIELDS.items()}
    return argparse.Namespace(**defaults | vars(args) | rope_translations(args))


def rope_scaling_from_args(args: argparse.Namespace) -> RopeScaling | None:
    """None also for flags that are incomplete, which `check_rope` reports."""
    args = with_one_rope_spelling(args)
    original = getattr(args, ORIGINAL_LENGTH)
    if args.rope_scaling_type == "llama3":
        return Llama3Scaling(*(getattr(args, name) for name in SCALING_OPTIONS["llama3"]))
    if args.rope_scaling_type == "yarn" and original:
        rest = (getattr(args, name) for name in SCALING_OPTIONS["yarn"][2:])
        return YarnScaling(args.rope_scaling_factor, original, args.rotary_base, *rest)
    if args.rope_scaling_type == "longrope" and original and args.long_factor and args.short_factor:
        is_long = args.seq_length > original
        divisors, scale = (args.long_factor, args.long_mscale) if is_long else (args.short_factor, args.short_mscale)
        stretch = max(args.max_position_embeddings / original, 1)
        return LongRopeScaling(tuple(divisors), scale or math.sqrt(1 + math.log(stretch, original)))
    return None


def check_rope(args: argparse.Namespace) -> None:
    """Leaves the translations on `args`."""
    typed, kind = vars(args).copy(), args.rope_scaling_type
    if args.partial_rotary_factor and args.rotary_percent not in (1, args.partial_rotary_factor):
        raise ConfigError("--partial-rotary-factor contradicts --rotary-percent; drop one of them")
    if args.use_rope_scaling and (kind not in (None, "llama3") or args.rotary_scaling_factor > 1):
        raise ConfigError("--use-rope-scaling stands for llama3, and another scaling is given too; drop one of them")
    if kind and args.rotary_scaling_factor not in (1, kind == "yarn" and args.rope_scaling_factor):
        raise ConfigError("--rotary-scaling-factor contradicts --rope-scaling-type and its factor; drop it")
    if args.rope_type == "rope" and (kind == "yarn" or args.rotary_scaling_factor > 1):
        raise ConfigError("--rope-type rope contradicts the flags that ask for YaRN; drop one of them")
    vars(args).update(rope_translations(args))
    if typed["rope_scaling_factor"] not in (_FIELDS["rope_scaling_factor"].default, args.rope_scaling_factor):
        args.notices.append(f"the RoPE scaling factor follows from other flags, and is {args.rope_scaling_factor:g}")
    used = SCALING_OPTIONS.get(args.rope_scaling_type, ())
    if kind is None and args.multi_latent_attention:
        used += _MEGATRON_YARN
    names = [name for name in (*ALL_SCALING_OPTIONS, *_MEGATRON_YARN) if typed[name] != _FIELDS[name].default]
    if unused := [_flag(name) for name in names if name not in used]:
        args.notices.append(f"RoPE scaling is {args.rope_scaling_type or 'off'}, with no use for {', '.join(unused)}")
    if args.multi_latent_attention or args.position_embedding_type == "rope":
        raise_config_problems(_rope_problems(args))
    elif args.rope_scaling_type:
        args.notices.append("--rope-scaling-type does nothing without --position-embedding-type rope")


def _rope_problems(args: argparse.Namespace) -> Iterator[str]:
    kind, width = args.rope_scaling_type, args.qk_pos_emb_head_dim
    if not args.multi_latent_attention:
        width = int((args.kv_channels or args.hidden_size // args.num_attention_heads) * args.rotary_percent)
        if width % 2:
            yield f"RoPE turns pairs of channels, but would get {width}; change --kv-channels or --rotary-percent"
    if kind == "llama3" and not args.low_freq_factor < args.high_freq_factor:
        yield f"--high-freq-factor must be above --low-freq-factor {args.low_freq_factor}; raise it"
    if kind in ("yarn", "longrope") and getattr(args, ORIGINAL_LENGTH) is None:
        yield f"--rope-scaling-type {kind} needs {_flag(ORIGINAL_LENGTH)}; give the length before scaling"
    elif kind == "yarn" and args.rope_scaling_factor < 1:
        yield (
            f"YaRN's factor is {args.rope_scaling_factor:g}; make it 1 or more. Without --multi-latent-attention it is "
            f"--max-position-embeddings over {_flag(ORIGINAL_LENGTH)}"
        )
    if kind == "yarn" and (args.beta_fast < args.beta_slow or args.rotary_base <= 1):
        yield "YaRN needs a --beta-fast of --beta-slow or more, and a --rotary-base above 1; raise them"
    if kind == "yarn" and args.multi_latent_attention and not getattr(args, ROUNDS_YARN):
        yield f"{_flag(ROUNDS_YARN)} cannot be combined with --multi-latent-attention; drop one of them"
    for name in ("long_factor", "short_factor") if kind == "longrope" else ():
        if (count := len(getattr(args, name) or ())) != width // 2:
            yield f"{_flag(name)} has {count} numbers; give one for each of RoPE's {width // 2} pairs"
