"""The angles of rotary position embedding, and the ways of stretching them over longer sequences."""

import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor

from megatron_npu.core import device as devices
from megatron_npu.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Keeps the fast frequencies, divides the slow ones by `factor`, and blends those between."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: float = 8192
    magnitude: ClassVar[float] = 1.0

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


def yarn_gain(factor: float, mscale: float) -> float:
    """YaRN's temperature, which makes up for the flatter softmax over a longer sequence."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """Keeps the pairs that rotate `beta_fast` times or more within the original length, divides the frequency of those
    that rotate `beta_slow` times or fewer by `factor`, and blends those between by their index."""

    factor: float
    original_max_position_embeddings: float
    base: float = 10000
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    rounds_ends: bool = True  # the blend starts and ends at whole indices

    @property
    def magnitude(self) -> float:
        return yarn_gain(self.factor, self.mscale) / yarn_gain(self.factor, self.mscale_all_dim)

    def __call__(self, frequencies: Tensor) -> Tensor:
        pairs, first_pair_turns = len(frequencies), self.original_max_position_embeddings / (2 * math.pi)
        fast, slow = (pairs * math.log(first_pair_turns / n, self.base) for n in (self.beta_fast, self.beta_slow))
        fast, slow = (math.floor(fast), math.ceil(slow)) if self.rounds_ends else (fast, slow)
        low, high = max(fast, 0), min(slow, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, device=frequencies.device) - low) / (high - low or 0.001)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)


@dataclasses.dataclass(frozen=True)
class LongRopeScaling:
    """Divides each frequency by a number of its own."""

    divisors: tuple[float, ...]
    magnitude: float = 1.0

    def __call__(self, frequencies: Tensor) -> Tensor:
        return frequencies / frequencies.new_tensor(self.divisors)


RopeScaling = Llama3Scaling | YarnScaling | LongRopeScaling


def with_tables(angles: Tensor) -> Tensor:
    """Attaches cos and sin to the angles, so that each layer of a pass need not compute them again."""
    if not angles.requires_grad:
        angles.tables = angles.cos(), angles.sin()  # type: ignore[attr-defined]
    return angles


def tables_of(angles: Tensor) -> tuple[Tensor, Tensor]:
    return getattr(angles, "tables", None) or (angles.cos(), angles.sin())


class _Angles(torch.nn.Module):
    """Holds no tensor, so neither a cast to 16 bits nor a build on `meta` can spoil the frequencies."""

    def __init__(self, width: int, base: float, interpolation: float | None, scaling: RopeScaling | None) -> None:
        super().__init__()
        self.width, self.base, self.interpolation, self.scaling = width, base, interpolation or 1, scaling
        self.magnitude = scaling.magnitude if scaling else 1.0  # multiplies cos and sin

    def angles(self, length: int, offset: int = 0, device: torch.device | None = None) -> Tensor:
        """[length, 1, 1, width] in fp32; the two halves are equal."""
        device = device or devices.current_device()
        frequencies = 1 / self.base ** (torch.arange(0, self.width, 2, dtype=torch.float32, device=device) / self.width)
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        positions = torch.arange(offset, offset + length, dtype=torch.float32, device=device) / self.interpolation
        return torch.outer(positions, frequencies).repeat(1, 2)[:, None, None]


class RotaryEmbedding(_Angles):
    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float,
        *,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: float = 10000,
        scaling: RopeScaling | None = None,
    ) -> None:
        super().__init__(int(kv_channels * rotary_percent), rotary_base, seq_len_interpolation_factor, scaling)

    def forward(self, max_seq_len: int, offset: int = 0, device: torch.device | None = None) -> Tensor:
        return self.angles(max_seq_len, offset, device)


class YarnRotaryEmbedding(_Angles):
    """Megatron's form of a RotaryEmbedding with a YarnScaling. `use_cpu_initialization` has no effect."""

    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float = 1.0,
        rotary_interleaved: bool = False,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: float = 10000.0,
        use_cpu_initialization: bool = False,
        scaling_factor: float = 1.0,
        original_max_position_embeddings: int = 4096,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        mscale: float = 1.0,
        mscale_all_dim: float = 0.0,
    ) -> None:
        if rotary_interleaved:
            raise ConfigError("rotary_interleaved is not supported here; set it in the TransformerConfig instead")
        scaling = YarnScaling(
            scaling_factor, original_max_position_embeddings, rotary_base, beta_fast, beta_slow, mscale, mscale_all_dim
        )
        super().__init__(int(kv_channels * rotary_percent), rotary_base, seq_len_interpolation_factor, scaling)

    def forward(self, max_seq_len: int, offset: int = 0) -> tuple[Tensor, float]:
        """The angles, and what multiplies their cos and sin."""
        return self.angles(max_seq_len, offset), self.magnitude
