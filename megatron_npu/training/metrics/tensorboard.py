"""The logged figures, and a heat map of the expert load, for TensorBoard."""

import os
import socket
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np

from megatron_npu.errors import ConfigError, named
from megatron_npu.training.metrics import tags
from megatron_npu.training.metrics.record import Record
from megatron_npu.training.metrics.side_output import SideOutput, move_tail

_IDLE, _EVEN, _DOUBLE = (33, 102, 172), (247, 247, 247), (178, 24, 43)
_RETRY_SECONDS = 300  # each try starts a file
_HEAT_MAP = "expert load, layer by expert"
_SUFFIX = ".megatron_npu"
_HEADER = struct.Struct("<QI")  # an event's length and a checksum; another checksum follows the event


def load_heat_map(load: np.ndarray) -> np.ndarray:
    """RGB, a row per layer and a column per expert: blue when idle, white at the layer's mean, red at twice that."""
    relative = load / np.maximum(load.mean(1, keepdims=True), 1e-9)
    channels = [np.interp(relative, [0, 1, 2], stops) for stops in zip(_IDLE, _EVEN, _DOUBLE, strict=True)]
    cell = max(512 // max(load.shape), 2)
    return np.stack(channels, -1).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)


class TensorBoardSink:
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
        self._written: tuple[int, set[str]] = -1, set()  # the last step, and its tags
        with self._output.opening():
            self._open()

    def _open(self) -> None:
        from tensorboard.compat import tf
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._opened = time.monotonic()
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{time.time_ns()}"
        name += _SUFFIX
        tf.io.gfile.makedirs(self.folder)
        self._records = RecordWriter(tf.io.gfile.GFile(os.path.join(self.folder, name), "wb"))
        self._add(file_version="brain.Event:2")
        self._records.flush()

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def _add_scalars(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": np.float32(value)} for tag, value in scalars.items()]
        self._add(step=step, summary={"value": values})

    def start_after(self, iteration: int) -> None:
        """Truncates our event files. TensorBoard's mark for a restart would also hide the curves over samples."""
        with self._output.attempt():
            has_written, self._written = self._written[0] >= 0, (-1, set())
            for path in sorted(Path(self.folder).glob(f"events.out.tfevents.*{_SUFFIX}")):
                if (offset := self._first_offset_after(path, iteration)) is not None:
                    move_tail(path, offset, path.with_name(path.name.replace("events.out.tfevents", "discarded")))
            if has_written:  # a running TensorBoard has already read past the cut, so start a new file
                self._records.close()
                self._open()

    def _first_offset_after(self, path: Path, iteration: int) -> int | None:
        with path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                start, length = file.tell() - _HEADER.size, _HEADER.unpack(header)[0]
                if start + length > os.fstat(file.fileno()).st_size or len(data := file.read(length + 4)) < length + 4:
                    return start
                event = self._event.FromString(data[:length])
                if event.step > iteration and not event.summary.value[0].tag.endswith(tags.BY_SAMPLES):
                    return start
        return None

    def write(self, record: Record) -> None:
        if self._output.is_failing and time.monotonic() - self._opened < _RETRY_SECONDS:
            return
        scalars, step = tags.by_step(record), record.iteration
        earlier = self._written[1] if self._written[0] == step else set()
        if not scalars or earlier & scalars.keys():  # the validation at a run's end may follow another
            return
        self._written = step, earlier | scalars.keys()
        with self._output.attempt(), np.errstate(over="ignore"):
            if self._output.is_failing:  # readers stop at the record that was cut short
                self._open()
            self._add_scalars(scalars, step)
            if by_samples := tags.by_samples(record):
                self._add_scalars(by_samples, record.samples)
            if record.expert_load is not None:
                picture = load_heat_map(record.expert_load)
                self._add(step=step, summary=self._summary.image(_HEAT_MAP, picture, dataformats="HWC"))
            self._records.flush()

    def close(self) -> None:
        with self._output.attempt():
            self._records.close()
