"""The moving average of the weights."""

import torch
from torch import Tensor


def ema_step_(averages: list[Tensor], params: list[Tensor], decay: float, updates: int | None) -> None:
    """With `updates`, counted from 1, the decay starts at 2/11 so that the initial weights are soon forgotten."""
    if updates is not None:
        decay = min(decay, (1 + updates) / (10 + updates))
    torch._foreach_lerp_(averages, params, 1 - decay)
