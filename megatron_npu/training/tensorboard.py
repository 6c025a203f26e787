"""The logged figures, and a heat map of the expert load, for TensorBoard."""

import numpy as np

from megatron_npu.core.agreement import fail_together
from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import ConfigError
from megatron_npu.training.utils import is_last_rank

_IDLE, _EVEN, _DOUBLE = (33, 102, 172), (247, 247, 247), (178, 24, 43)


def load_heat_map(load: np.ndarray) -> np.ndarray:
    """RGB, a row per layer and a column per expert: blue when idle, white at the layer's mean, red at twice that."""
    relative = load / np.maximum(load.mean(1, keepdims=True), 1e-9)
    channels = [np.interp(relative, [0, 1, 2], stops) for stops in zip(_IDLE, _EVEN, _DOUBLE, strict=True)]
    cell = max(512 // max(load.shape), 2)
    return np.stack(channels, -1).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)


class Board:
    def __init__(self, folder: str) -> None:
        try:
            import PIL  # noqa: F401  (torch needs it for images)
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(folder)
        except ImportError as error:
            raise ConfigError(f"--tensorboard-dir needs {error.name}; run `pip install tensorboard`") from error
        except OSError as error:
            raise ConfigError(f"--tensorboard-dir {folder} cannot be written ({error}); choose another") from error

    def write(self, figures: dict[str, float], iteration: int, moe: MoEMetrics | None = None) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name.replace("/", " per "), value, iteration)  # a slash would start a section
        if moe is not None:
            self.writer.add_image("expert load, layer by expert", load_heat_map(moe.load), iteration, dataformats="HWC")
        self.writer.flush()


def open_board(folder: str | None) -> Board | None:
    """On the rank that prints the log. Every rank must call this."""
    with fail_together():
        return Board(folder) if folder and is_last_rank() else None
