"""Puts the runs' data, the scripts and the styles into one HTML page."""

import base64
import hashlib
import html
import json
import string
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from megatron_npu import __version__
from megatron_npu.tools.report.comparison import Comparison
from megatron_npu.tools.report.panels import sections_of
from megatron_npu.tools.report.runs import Run, Series
from megatron_npu.tools.report.summary import difference_sentences, key_figures

_SCRIPTS = ("series.js", "chart.js", "page.js")
_EXACT_IN_FP32 = 2**24


class _Arrays:
    """The page's numbers, each distinct array once. `unpack` in series.js reads them."""

    def __init__(self) -> None:
        self.packed: list[tuple[int, str]] = []  # the bytes of a number, and the data
        self._places: dict[tuple[int, bytes], int] = {}

    def _add(self, numbers: np.ndarray, width: int) -> int:
        # Neighbours share their high bytes, so the first bytes of all numbers come first, then the second ones.
        planes = numbers.astype(f"<f{width}").view(np.uint8).reshape(-1, width).T.tobytes()
        if (key := (width, hashlib.sha256(planes).digest())) not in self._places:
            self._places[key] = len(self.packed)
            self.packed.append((width, base64.b64encode(zlib.compress(planes, 3)).decode()))
        return self._places[key]

    def line(self, run: int, series: Series, is_exact: bool = False) -> dict[str, int]:
        is_wide = is_exact or bool((np.abs(series.values[np.isfinite(series.values)]) > _EXACT_IN_FP32).any())
        gaps = np.diff(series.steps, prepend=0)
        return {"run": run, "gaps": self._add(gaps, 8), "values": self._add(series.values, 8 if is_wide else 4)}


def page_data(runs: Sequence[Run], comparisons: Sequence[Comparison], tolerance: float) -> dict[str, Any]:
    arrays = _Arrays()
    sections = [
        {
            "title": section.title,
            "isOpen": section.is_open,
            "panels": [
                {
                    "title": panel.title,
                    "isMain": panel.is_main,
                    "lines": [arrays.line(run, line) for run, line in enumerate(panel.lines) if len(line.steps)],
                }
                for panel in section.panels
            ],
        }
        for section in sections_of(runs)
    ]
    ends = [int(step) for run in runs for series in run.series.values() for step in series.steps[[0, -1]]]
    ends += [event.iteration for run in runs for event in run.events]
    return {
        "tolerance": tolerance,
        "steps": [min(ends), max(ends)],
        "runs": [
            {
                "label": run.label,
                "path": str(run.path),
                "figures": key_figures(run),
                "notes": run.notes,
                "events": run.events,
            }
            for run in runs
        ],
        "comparisons": [
            {"line": arrays.line(run, each.difference, is_exact=True), "sentences": difference_sentences(each)}
            for run, each in enumerate(comparisons, 1)
        ],
        "sections": sections,
        "arrays": arrays.packed,
    }


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _source_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render_page(runs: Sequence[Run], comparisons: Sequence[Comparison], tolerance: float, summary: list[str]) -> str:
    """The page's policy lets the browser run our script and style alone, and fetch nothing."""
    script, style = "".join(map(_asset, _SCRIPTS)), _asset("page.css")
    data = json.dumps(page_data(runs, comparisons, tolerance), separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; script-src {_source_hash(script)}; style-src {_source_hash(style)}",
        style=style,
        script=script,
        data=data.replace("<", "\\u003c"),  # or a message could close the element
        summary=html.escape("\n".join(summary)),
        version=__version__,
    )
