"""Writes the two generated runs that docs/report.md pictures and times: `python docs/generate_runs.py FOLDER [STEPS]`.

No model is trained. The old run is a log in Megatron's format, and the new one a metrics file. The new run's learning
rate decays faster from 40% of the steps on, so that the two part.
"""

import json
import sys
from pathlib import Path

import numpy as np


def generated_figures(steps: int, is_new: bool) -> dict[str, np.ndarray]:
    step, data, own = np.arange(1, steps + 1), np.random.default_rng(0), np.random.default_rng(1 + is_new)
    share = step / steps
    drift = np.maximum(share - 0.4, 0) * is_new
    rate = 3e-4 * np.minimum(share / 0.02, 0.55 + 0.45 * np.cos(np.pi * share)) * (1 - 0.5 * drift)
    loss = (1.75 + 9 / (1 + 600 * share) ** 0.45 + data.normal(0, 0.03, steps)) * (1 + 0.012 * drift)
    loss *= 1 + own.normal(0, 1.2e-4, steps)
    norm = (0.25 + 2 / (1 + 300 * share)) * np.exp(data.normal(0, 0.1, steps) + own.normal(0, 0.01, steps))
    for place, loss_factor, norm_factor in [(0.23, 1.9, 7), *([(0.71, 1900, 900)] if is_new else [])]:
        loss[int(place * steps)] *= loss_factor
        norm[int(place * steps)] *= norm_factor
    milliseconds = (2950 if is_new else 3100) * np.exp(own.normal(0, 0.008, steps))
    milliseconds[(share > 0.55) & (share < 0.57)] *= 1.2 if is_new else 1
    figures = {
        "consumed samples": 256 * step,
        "elapsed time per iteration (ms)": milliseconds,
        "throughput per GPU (TFLOP/s/GPU)": 3.6e5 / milliseconds,
        "learning rate": rate,
        "global batch size": np.full(steps, 256),
        "lm loss": loss,
        "load_balancing_loss": 1.01 + 0.5 / (1 + 200 * share) + own.normal(0, 0.005, steps),
        "loss scale": np.ones(steps),
        "grad norm": norm,
        "number of skipped iterations": np.zeros(steps, int),
        "number of nan iterations": np.zeros(steps, int),
    }
    ours = {
        "tokens/s": 256 * 4096e3 / milliseconds,
        "peak memory (MiB)": np.maximum.accumulate(own.normal(48000, 250, steps)),
        "expert load (max/mean)": 1.4 + 3 / (1 + 100 * share) + own.gamma(2, 0.06, steps),
        "rank load (max/mean)": 1.05 + 0.6 / (1 + 100 * share) + own.gamma(2, 0.015, steps),
        "dropped tokens (%)": np.zeros(steps),
        "idle experts": own.poisson(6 / (1 + 400 * share)),
    }
    return figures | (ours if is_new else {})


def write_runs(folder: Path, steps: int) -> None:
    (folder / "new").mkdir(parents=True, exist_ok=True)
    events = {
        int(0.23 * steps) + 1: ("spike", "the loss is far above its recent run"),
        int(0.55 * steps) + 1: ("straggler", "rank 11 is slow in compute"),
        int(0.71 * steps) + 1: ("skip", "the loss is far above its recent run, so the step is skipped"),
    }
    for is_new, path in enumerate([folder / "old.log", folder / "new" / "metrics.jsonl"]):
        figures = generated_figures(steps, bool(is_new))
        with path.open("w") as file:
            for step, row in enumerate(zip(*(column.tolist() for column in figures.values()), strict=True), 1):
                records = [dict(zip(figures, row, strict=True))]
                lines = [
                    f"iteration {step:8d}/{steps:8d} |" + "".join(f" {k}: {v:.8g} |" for k, v in records[0].items())
                ]
                if step % max(steps // 50, 1) == 0:
                    loss = np.median(figures["lm loss"][max(step - 200, 0) : step]) + 0.04
                    records.append({"lm loss validation": loss})
                    lines.append(f"validation loss at iteration {step} | lm loss value: {loss:.6E} | ")
                if step in events:
                    records.append(dict(zip(("event", "message"), events[step], strict=True)))
                for line in [json.dumps({"iteration": step, **each}) for each in records] if is_new else lines:
                    print(line, file=file)


if __name__ == "__main__":
    write_runs(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100_000)
