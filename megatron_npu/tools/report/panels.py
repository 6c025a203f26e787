"""Which figures the page draws, in which order and under which titles."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from megatron_npu.tools.report.records import PEAK_MEMORY, PEAK_RESERVED
from megatron_npu.tools.report.runs import LOSS, Run, Series
from megatron_npu.tools.report.summary import STEP_TIME, VALIDATION_LOSS

# By section and title, a figure's names: ours first, then Megatron's.
_KNOWN: dict[str, dict[str, tuple[str, ...]]] = {
    "Training": {
        "Loss": (LOSS,),
        "Validation loss": (VALIDATION_LOSS,),
        "Gradient norm": ("grad norm",),
        "Learning rate": ("learning rate",),
    },
    "Speed and memory": {
        "Step time (ms)": (STEP_TIME,),
        "TFLOP/s per device": ("TFLOP/s per device", "throughput per GPU (TFLOP/s/GPU)"),
        "Peak memory (MiB)": (PEAK_MEMORY,),
        "Tokens per second": ("tokens/s",),
        "MFU (%)": ("MFU (%)",),
        "Peak reserved memory (MiB)": (PEAK_RESERVED,),
    },
    "Experts": {
        "Expert load (max/mean)": ("expert load (max/mean)",),
        "Rank load (max/mean)": ("rank load (max/mean)",),
        "Load-balancing loss": ("load_balancing_loss", "seq_load_balancing_loss"),
        "Dropped tokens (%)": ("dropped tokens (%)",),
        "Idle experts": ("idle experts",),
    },
}
_MOST_OPEN_PANELS = 12
_MOST_FURTHER_POINTS, _FEWEST_POINTS = 4_000_000, 1000  # in all further figures together, and in each


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    lines: list[Series]  # one for each run, empty where the run lacks the figure
    is_main: bool = False


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    panels: list[Panel]
    is_open: bool = True


def extremes(series: Series, most: int) -> Series:
    """At most so many points: the lowest and the highest of each stretch, so that no spike is lost."""
    count = len(series.steps)
    if count <= most:
        return series
    width = -(-count // (most // 2))
    stretches = np.pad(series.values, (0, -count % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, count, width)
    kept = np.union1d(starts + stretches.argmin(1), starts + stretches.argmax(1))
    return Series(series.steps[kept], series.values[kept])


def _further_section(panels: list[Panel]) -> Section:
    """Figures for each layer can outnumber all the rest, and would make the page too large to open."""
    sizes = [len(line.steps) for panel in panels for line in panel.lines]
    if sum(sizes) <= _MOST_FURTHER_POINTS:
        return Section("Further figures", panels, is_open=False)
    most = max(_MOST_FURTHER_POINTS // sum(map(bool, sizes)), _FEWEST_POINTS)
    thinned = [Panel(panel.title, [extremes(line, most) for line in panel.lines]) for panel in panels]
    return Section(f"Further figures, each thinned to its {most} lowest and highest points", thinned, is_open=False)


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def sections_of(runs: Sequence[Run]) -> list[Section]:
    def panels(figures: dict[str, tuple[str, ...]]) -> list[Panel]:
        every = (Panel(title, [run.get(*names) for run in runs], LOSS in names) for title, names in figures.items())
        return [panel for panel in every if any(len(line.steps) for line in panel.lines)]

    known = {name for figures in _KNOWN.values() for names in figures.values() for name in names}
    rest = sorted({name for run in runs for name in run.series} - known, key=_natural)
    corpora = [name for name in rest if name.startswith(f"{VALIDATION_LOSS}/")]
    sections = [
        *(Section(title, panels(figures)) for title, figures in _KNOWN.items()),
        Section(
            "Validation loss by corpus",
            panels({name.partition("/")[2]: (name,) for name in corpora}),
            is_open=len(corpora) <= _MOST_OPEN_PANELS,
        ),
        _further_section(panels({name: (name,) for name in rest if name not in corpora})),
    ]
    return [section for section in sections if section.panels]
