"""Timing the sides of a benchmark in alternating rounds, and printing the results."""

import dataclasses
import json
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import torch

from megatron_npu.core import device
from megatron_npu.core.ops.matmul import matmul
from megatron_npu.errors import ConfigError
from megatron_npu.options import option
from megatron_npu.tools.bench.workloads import Workload

Side = TypeVar("Side", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Figure:
    """A ratio and its target, which is one of `least` and `most`."""

    name: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def target(self) -> float:
        return self.least or self.most or 0

    @property
    def is_met(self) -> bool:
        """Compared after rounding to the two decimals that are printed."""
        return round(self.value, 2) <= self.target if self.least is None else round(self.value, 2) >= self.target


@dataclasses.dataclass
class BenchFlags:
    rounds: int = option(10, "Timed rounds of each side.", least=1)
    bf16: bool = option(False, "Use bf16 on a CPU too. An accelerator always does.")
    json: str | None = option(None, "A file for the main ratios and their targets.", path=True)

    def record(self, figures: Sequence[Figure]) -> None:
        try:
            if self.json:
                Path(self.json).write_text(json.dumps([dataclasses.asdict(figure) for figure in figures], indent=1))
        except OSError as error:
            raise ConfigError(f"cannot write to --json {self.json}: {error}; name another file") from error

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 or device.is_accelerator() else torch.float32

    @property
    def platform(self) -> str:
        return f"{device.device_name()}, {str(self.dtype).removeprefix('torch.')}, torch {torch.__version__}"

    def heading(self, ranks: int, threads: int) -> str:
        return f"{self.platform}; {ranks} x {threads} threads; the fastest of {self.rounds} alternating rounds"


@dataclasses.dataclass
class WorkloadFlags(BenchFlags):
    model: Literal["reference", "qwen3-30b-a3b", "tiny"] | None = option(
        None, "Default: reference on a CPU, and else four layers of qwen3-30b-a3b."
    )


@dataclasses.dataclass(frozen=True)
class Timing:
    rounds: list[float]

    @property
    def best(self) -> float:
        return min(self.rounds)

    @property
    def spread(self) -> str:
        """How far the median round lies above the fastest."""
        return f"{statistics.median(self.rounds) / self.best - 1:.0%}"


def alternate(sides: Mapping[Side, Callable[[], float]], rounds: int) -> dict[Side, Timing]:
    """Times the sides alternately, which spreads the machine's noise evenly. The first round is a warm-up.

    Each side is a function that returns its seconds.
    """
    table = [{name: side() for name, side in sides.items()} for _ in range(rounds + 1)][1:]
    return {name: Timing([row[name] for row in table]) for name in sides}


class LargeMatmul:
    """The upper bound on speed: no training step reaches more FLOP/s than one large matmul."""

    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        # A toy model gets a toy product: the full one takes an emulated device hours.
        size = min(8192 if device.is_accelerator() else 2048, 16 * work.hidden)
        self.left, self.right, self.out = torch.randn(3, size, size, dtype=dtype, device=device.current_device())

    def step(self) -> float:
        """Returns its FLOPs."""
        for _ in range(4):
            matmul(self.left, self.right, out=self.out)
        return 4 * 2.0 * len(self.left) ** 3


def figure_rows(figures: Sequence[Figure]) -> list[list[str]]:
    rows = [["Figure", "Measured", "Target", "Met"]]
    for figure in figures:
        target = f"{'at most' if figure.least is None else 'at least'} {figure.target:.2f}"
        rows.append([figure.name, f"{figure.value:.2f}", target, "yes" if figure.is_met else "no"])
    return rows


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        print("  ".join(cells), flush=True)
