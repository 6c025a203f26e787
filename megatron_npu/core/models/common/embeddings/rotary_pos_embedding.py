"""The angles of rotary position embedding."""

import dataclasses
import math

import torch
from torch import Tensor

from megatron_npu.core import device as devices


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Keeps the fast frequencies, divides the slow ones by `factor`, and blends those between."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: float = 8192

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class RotaryEmbedding(torch.nn.Module):
    """Holds no tensor, so neither a cast to 16 bits nor a build on `meta` can spoil the frequencies."""

    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float,
        *,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: float = 10000,
        scaling: Llama3Scaling | None = None,
    ) -> None:
        super().__init__()
        self.width, self.base = int(kv_channels * rotary_percent), rotary_base
        self.interpolation, self.scaling = seq_len_interpolation_factor or 1, scaling

    def forward(self, max_seq_len: int, offset: int = 0, device: torch.device | None = None) -> Tensor:
        """[max_seq_len, 1, 1, width] in fp32; the two halves are equal."""
        device = device or devices.current_device()
        frequencies = 1 / self.base ** (torch.arange(0, self.width, 2, dtype=torch.float32, device=device) / self.width)
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device) / self.interpolation
        return torch.outer(positions, frequencies).repeat(1, 2)[:, None, None]
