"""The angles of rotary position embedding."""

import torch
from torch import Tensor

from megatron_npu.core import device as devices


class RotaryEmbedding(torch.nn.Module):
    """Holds no tensor, so neither a cast to 16 bits nor a build on `meta` can spoil the frequencies."""

    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: float = 10000,
    ) -> None:
        super().__init__()
        self.width, self.base = int(kv_channels * rotary_percent), rotary_base
        self.interpolation = seq_len_interpolation_factor or 1

    def forward(self, max_seq_len: int, offset: int = 0, device: torch.device | None = None) -> Tensor:
        """[max_seq_len, 1, 1, width] in fp32; the two halves are equal."""
        device = device or devices.current_device()
        frequencies = 1 / self.base ** (torch.arange(0, self.width, 2, dtype=torch.float32, device=device) / self.width)
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device) / self.interpolation
        return torch.outer(positions, frequencies).repeat(1, 2)[:, None, None]
