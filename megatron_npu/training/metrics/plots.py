"""Pictures of a run: its loss curve and its experts' load."""

import contextlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np

from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import ConfigError, named
from megatron_npu.training.metrics.side_output import SideOutput

_CURVES = {"lm loss": ("training", "-"), "lm loss validation": ("validation", "o")}


class Plots:
    """Keeps the losses in a file, so that a resumed run draws the whole curve."""

    def __init__(self, folder: str, iteration: int) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError(f"{named('--plot-dir')} needs matplotlib; run `pip install matplotlib`")
        self.folder, self.history = Path(folder), Path(folder) / "losses.jsonl"
        self.load: np.ndarray | None = None
        self._output = SideOutput("--plot-dir", folder)
        with self._output.opening():
            self.folder.mkdir(parents=True, exist_ok=True)
            self.history.touch()
            # Steps after the checkpoint are run again.
            earlier = [record for record in self._records() if record["iteration"] <= iteration]
            self.history.write_text("".join(f"{json.dumps(record)}\n" for record in earlier))

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for line in self.history.read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError):  # a kill can cut a line short
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and isinstance(record.get("iteration"), int)]

    def write(self, figures: dict[str, float], iteration: int, moe: MoEMetrics | None = None) -> None:
        if moe is not None:
            self.load = moe.load
        if losses := {name: figures[name] for name in _CURVES if name in figures}:
            with self._output.attempt(), self.history.open("a") as history:
                history.write(f"{json.dumps({'iteration': iteration, **losses})}\n")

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
        (figure, axes), records = _new_figure(), self._records()
        for name, (label, style) in _CURVES.items():
            if points := {record["iteration"]: record[name] for record in records if name in record}:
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
