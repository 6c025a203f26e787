"""Pictures of a run: its loss curve and its experts' load."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from megatron_npu.errors import ConfigError, named
from megatron_npu.training.metrics.metrics_file import MetricsFile
from megatron_npu.training.metrics.record import Record
from megatron_npu.training.metrics.side_output import SideOutput

_CURVES = {"lm loss": ("training", "-"), "lm loss validation": ("validation", "o")}


class Plots:
    """Keeps the losses in a file, so that a resumed run draws the whole curve."""

    def __init__(self, folder: str) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError(f"{named('--plot-dir')} needs matplotlib; run `pip install matplotlib`")
        self.folder, self._output = Path(folder), SideOutput("--plot-dir", folder)
        self.history = MetricsFile(self.folder / "losses.jsonl", self._output)
        self.load: np.ndarray | None = None

    def start_after(self, iteration: int) -> None:
        self.history.start_after(iteration)

    def write(self, record: Record) -> None:
        if record.expert_load is not None:
            self.load = record.expert_load
        if losses := {name: record.figures[name] for name in _CURVES if name in record.figures}:
            self.history.write(dataclasses.replace(record, figures=losses))

    def close(self) -> None:
        """Draws the pictures."""
        with self._output.attempt():
            pictures = {"loss.png": self._loss_curve()}
            if self.load is not None:
                pictures["expert-load.png"] = _expert_load(self.load)
            for name, figure in pictures.items():
                figure.savefig(self.folder / name, dpi=100)
            print(f"drew {' and '.join(str(self.folder / name) for name in pictures)}", flush=True)

    def _loss_curve(self) -> Any:
        (figure, axes), records = _new_figure(), list(self.history.records())
        for name, (label, style) in _CURVES.items():
            if points := {record.iteration: record.figures[name] for record in records if name in record.figures}:
                axes.plot(list(points), list(points.values()), style, label=label)
                axes.legend(frameon=False)
        axes.set(xlabel="step", ylabel="language-model loss")
        axes.spines[["top", "right"]].set_visible(False)
        return figure


def _new_figure() -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6, 3), layout="constrained")
    return figure, figure.subplots()


def _expert_load(load: np.ndarray) -> Any:
    figure, axes = _new_figure()
    relative = load / np.maximum(load.mean(1, keepdims=True), 1e-9)
    image = axes.imshow(relative, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="tokens, over the layer's mean")
    axes.set(xlabel="expert", ylabel="MoE layer")
    axes.locator_params(integer=True, min_n_ticks=1)
    return figure
