"""A picture of when one rank computes and when its all-to-alls travel, from torch's profiler."""

import dataclasses
from collections.abc import Callable

import torch

BACKWARD = "backward pass"
_KINDS = {
    "aten::mm": "outputs and input gradients",
    "aten::addmm_": "weight gradients",
    "gloo:all_to_all": "all-to-all",
}
_COLOURS = dict(zip(_KINDS.values(), ("#2166ac", "#92c5de", "#d6604d"), strict=True))


@dataclasses.dataclass(frozen=True)
class Trace:
    spans: dict[str, list[tuple[float, float]]]  # by kind: start and end, in milliseconds
    backward: tuple[float, float]


def record(step: Callable[[], None]) -> Trace:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.distributed.barrier()  # the profiler takes a while to start, and not equally long on each rank
        step()
    events = profile.events() or []
    origin = min(event.time_range.start for event in events if event.name in _KINDS)

    def spans(name: str) -> list[tuple[float, float]]:
        ranges = (event.time_range for event in events if event.name == name)
        return sorted(((span.start - origin) / 1000, (span.end - origin) / 1000) for span in ranges)

    return Trace({kind: spans(name) for name, kind in _KINDS.items()}, spans(BACKWARD)[0])


def draw(traces: dict[str, Trace], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 * len(traces) + 0.6), layout="constrained")
    for axes, (title, trace) in zip(figure.subplots(len(traces), sharex=True), traces.items(), strict=True):
        for kind, spans in trace.spans.items():
            bars = [(start, end - start) for start, end in spans]
            lane = (-0.35 if kind == "all-to-all" else 0.65, 0.7)
            axes.broken_barh(bars, lane, facecolor=_COLOURS[kind], edgecolor="white", linewidth=0.4, label=kind)
        axes.axvline(trace.backward[0], color="black", linewidth=0.8, linestyle="--", label="backward starts")
        axes.set_yticks([0, 1], ["link", "matmuls"])
        axes.set_title(f"{title}: {trace.backward[1]:.0f} ms", loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
