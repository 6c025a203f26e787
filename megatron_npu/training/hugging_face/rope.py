"""From config.json's RoPE scaling to options, and back."""

from collections.abc import Iterator
from typing import Any

from megatron_npu.core.transformer.rotary_embedding import yarn_gain
from megatron_npu.training.flags.rope import ORIGINAL_LENGTH, ROUNDS_YARN, SCALING_OPTIONS, mscale_for_gain
from megatron_npu.training.hugging_face.families.family import Config

LENGTH = "original_max_position_embeddings"
# For each type, the keys that it must have, and their options.
KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "llama3": dict(zip(("factor", *SCALING_OPTIONS["llama3"][1:]), SCALING_OPTIONS["llama3"], strict=True)),
    "linear": {"factor": "rotary_seq_len_interpolation_factor"},
    "yarn": {"factor": "rope_scaling_factor", LENGTH: ORIGINAL_LENGTH},
}


def read_yarn(rope: Config, options: dict[str, Any]) -> Iterator[str]:
    """Adds what YaRN has beside its KEYS, with transformers' meanings."""
    factor, mscale, all_dim = rope["factor"], rope.get("mscale"), rope.get("mscale_all_dim") or 0.0
    if (magnitude := rope.get("attention_factor")) is not None or not (mscale and all_dim):
        gain = (yarn_gain(factor, 1) if magnitude is None else magnitude) * yarn_gain(factor, all_dim)
        mscale = mscale_for_gain(factor, gain) if factor > 1 else 1.0
    options.update(beta_fast=rope.get("beta_fast") or 32, beta_slow=rope.get("beta_slow") or 1)
    options.update(rope_scaling_mscale=mscale, rope_scaling_mscale_all_dim=all_dim)
    if not options.get("multi_latent_attention"):  # there the flags take the factor from the two lengths
        options["max_position_embeddings"] = longest = round(factor * rope[LENGTH])
        if abs(longest - factor * rope[LENGTH]) > 1e-6:
            yield f"has a YaRN factor that makes {LENGTH} a fraction, which is not supported"
    options[ROUNDS_YARN] = bool(rope.get("truncate", True))
    if options.get("multi_latent_attention") and not options[ROUNDS_YARN]:
        yield "has YaRN with truncate off, which is not supported with latent attention"
    if factor < 1 or (factor == 1 and magnitude not in (None, 1)):
        yield f"has a YaRN factor of {factor}; only factors above 1 are supported"


def describe_scaling(settings: dict[str, Any]) -> Config | None:
    if (kind := settings.get("rope_scaling_type")) not in ("llama3", "yarn"):
        factor = settings.get("rotary_seq_len_interpolation_factor")
        return {"rope_type": "linear", "factor": float(factor)} if factor else None
    rope: Config = {key: float(settings[name]) for key, name in KEYS[kind].items()}
    rope.update({"rope_type": kind, LENGTH: int(rope[LENGTH])})
    if kind == "yarn":
        mscale, all_dim = float(settings["rope_scaling_mscale"]), float(settings["rope_scaling_mscale_all_dim"])
        rope.update(type=kind, beta_fast=float(settings["beta_fast"]), beta_slow=float(settings["beta_slow"]))
        if not settings[ROUNDS_YARN]:
            rope["truncate"] = False
        if (mscale, all_dim) != (1, 0):
            rope.update(mscale=mscale, mscale_all_dim=all_dim)
            if not (mscale and all_dim):  # transformers would not read them
                rope["attention_factor"] = yarn_gain(rope["factor"], mscale) / yarn_gain(rope["factor"], all_dim)
    return rope
