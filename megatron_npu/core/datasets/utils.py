"""Splits and blend lists."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from megatron_npu.errors import ConfigError

Blend = tuple[list[str], list[float] | None]


class Split(Enum):
    train = 0
    valid = 1
    test = 2


def compile_helpers() -> None:
    """Megatron compiles its index builders here. Ours are numpy, so there is nothing to compile."""


def normalize(weights: Sequence[float]) -> list[float]:
    values = np.array(weights, dtype=np.float64)
    return (values / values.sum()).tolist()


def get_blend_from_list(blend: Sequence[str] | None) -> Blend | None:
    """Read `PREFIX...` or `WEIGHT PREFIX WEIGHT PREFIX...` as (prefixes, weights or None)."""
    if blend is None:
        return None
    words = [str(word).strip() for word in blend]
    numbers = [_as_number(word) for word in words]
    weights = [number for number in numbers[::2] if number is not None]
    if not weights or len(words) == 1:
        return words, None
    if 2 * len(weights) != len(words):
        raise ConfigError(
            f"the data path {' '.join(words)!r} has weights for only some of its prefixes; "
            "put a weight before every prefix, or before none"
        )
    return words[1::2], weights


def _as_number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
