"""The logged figures, and a heat map of the expert load, for TensorBoard."""

import os
import socket
import time
from typing import Any

import numpy as np

from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import ConfigError, named
from megatron_npu.training.metrics.side_output import SideOutput

_IDLE, _EVEN, _DOUBLE = (33, 102, 172), (247, 247, 247), (178, 24, 43)
_RETRY_SECONDS = 300  # each try starts a file


def load_heat_map(load: np.ndarray) -> np.ndarray:
    """RGB, a row per layer and a column per expert: blue when idle, white at the layer's mean, red at twice that."""
    relative = load / np.maximum(load.mean(1, keepdims=True), 1e-9)
    channels = [np.interp(relative, [0, 1, 2], stops) for stops in zip(_IDLE, _EVEN, _DOUBLE, strict=True)]
    cell = max(512 // max(load.shape), 2)
    return np.stack(channels, -1).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)


class Board:
    """Writes the events itself: SummaryWriter does so in a thread, which a full disk ends with a traceback."""

    def __init__(self, folder: str) -> None:
        self.folder, self._output = folder, SideOutput("--tensorboard-dir", folder)
        try:
            import PIL  # noqa: F401  (torch needs it for images)
            from tensorboard.compat.proto.event_pb2 import Event
            from torch.utils.tensorboard import summary
        except ImportError as error:
            raise ConfigError(
                f"{named('--tensorboard-dir')} needs {error.name}; run `pip install tensorboard`"
            ) from error
        self._event, self._summary = Event, summary
        with self._output.opening():
            self._open()

    def _open(self) -> None:
        from tensorboard.compat import tf
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._opened = time.monotonic()
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{time.time_ns()}"
        tf.io.gfile.makedirs(self.folder)
        self._records = RecordWriter(tf.io.gfile.GFile(os.path.join(self.folder, name), "wb"))
        self._add(file_version="brain.Event:2")
        self._records.flush()

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def write(self, figures: dict[str, float], iteration: int, moe: MoEMetrics | None = None) -> None:
        if self._output.is_failing and time.monotonic() - self._opened < _RETRY_SECONDS:
            return
        with self._output.attempt():
            if self._output.is_failing:  # readers stop at the record that was cut short
                self._open()
            for name, value in figures.items():  # a slash would start a section
                self._add(step=iteration, summary=self._summary.scalar(name.replace("/", " per "), value))
            if moe is not None:
                picture = self._summary.image(
                    "expert load, layer by expert", load_heat_map(moe.load), dataformats="HWC"
                )
                self._add(step=iteration, summary=picture)
            self._records.flush()

    def close(self) -> None:
        with self._output.attempt():
            self._records.close()
