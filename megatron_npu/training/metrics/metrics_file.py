"""`--metrics-file`: a JSON object on a line for each record, in the order of the steps."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_npu.errors import ConfigError
from megatron_npu.training.metrics.record import Record
from megatron_npu.training.metrics.side_output import SideOutput, move_tail

NAME = "metrics.jsonl"
_START = b'{"iteration"'


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("iteration"), int) else None


def _lines(path: Path) -> Iterator[bytes]:
    if path.is_file():  # and not a pipe or a device
        with path.open("rb") as file:
            yield from file


def may_be_ours(path: Path) -> bool:
    """Whether the file is absent, is empty, or begins like one of our metrics files."""
    first = next(_lines(path), b"")
    return _START.startswith(first[: len(_START)]) or _parsed(first) is not None


class MetricsFile:
    def __init__(self, path: Path, output: SideOutput | None = None) -> None:
        self.path, self._output = path, output or SideOutput("--metrics-file", path)
        with self._output.opening():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not may_be_ours(path):
                raise ConfigError(f"{self._output.name} holds something else than metrics; choose another file")
            path.open("a").close()

    def start_after(self, iteration: int) -> None:
        with self._output.attempt():
            kept = 0
            for line in _lines(self.path):
                entry = _parsed(line) or {"iteration": 0}
                # A kill may have cut the last line short. The evaluations at a run's end are made again.
                if not line.endswith(b"\n") or entry["iteration"] + bool(entry.get("final")) > iteration:
                    move_tail(self.path, kept, self.path.with_name(f"{self.path.name}.discarded"))
                    break
                kept += len(line)

    def records(self) -> Iterator[Record]:
        """The figures that the file holds."""
        samples = 0
        for entry in filter(None, map(_parsed, _lines(self.path))):
            iteration, is_final = entry.pop("iteration"), entry.pop("final", False)
            if "event" not in entry:
                samples = entry.get("consumed samples", samples)
                figures = {name: float(value) for name, value in entry.items()}
                yield Record(iteration, samples, figures, is_final=is_final)

    def write(self, record: Record) -> None:
        entry: dict[str, Any] = {"iteration": record.iteration}
        entry |= {name: x if math.isfinite(x) else str(x) for name, x in record.figures.items()}  # JSON has no NaN
        if record.event is not None:
            entry |= {"event": record.event.kind, "message": record.event.message, **record.event.details}
        if record.is_final:
            entry["final"] = True
        with self._output.attempt(), self.path.open("a") as file:
            file.write("\n" * self._output.is_failing + json.dumps(entry) + "\n")  # a full disk leaves half a line

    def close(self) -> None:
        """Nothing is kept open."""
