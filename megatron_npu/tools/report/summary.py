"""The runs and their comparison in words, for the terminal and for the head of the page."""

from collections.abc import Sequence

import numpy as np

from megatron_npu.tools.report.comparison import Comparison
from megatron_npu.tools.report.records import PEAK_MEMORY
from megatron_npu.tools.report.runs import LOSS, Run

VALIDATION_LOSS, STEP_TIME = f"{LOSS} validation", "elapsed time per iteration (ms)"


def printable(text: str) -> str:
    """A name can hold a terminal's control codes, or bytes that are not text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _finite(run: Run, name: str) -> np.ndarray:
    values = run.get(name).values
    return values[np.isfinite(values)]


def key_figures(run: Run) -> dict[str, str]:
    """The figures for the table of runs, as far as this run has them."""
    figures = {"steps": f"{run.steps[0]} to {run.steps[-1]}"} if len(run.steps) else {}
    for title, name in (("last loss", LOSS), ("last validation loss", VALIDATION_LOSS)):
        if name in run.series:
            figures[title] = f"{run.series[name].values[-1]:.5g}"
    if len(times := _finite(run, STEP_TIME)):
        figures["median step"] = f"{np.median(times):.1f} ms"
    if len(sizes := _finite(run, PEAK_MEMORY)):
        figures["peak memory"] = f"{sizes.max() / 1024:.1f} GiB" if sizes.max() >= 1024 else f"{sizes.max():.0f} MiB"
    return figures | {"events": str(len(run.events))}


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.3g}'):g}%"


def difference_sentences(comparison: Comparison) -> list[str]:
    """The sentences about the difference that do not depend on the tolerance."""
    steps, shares = comparison.difference
    is_finite = np.isfinite(shares)
    if not is_finite.any():
        return comparison.notes
    steps, shares = steps[is_finite], shares[is_finite]
    sizes = np.abs(shares)
    if not sizes.any():
        return ["The losses are equal" + ("." if is_finite.all() else " where both are finite."), *comparison.notes]
    usual = f"The median difference is {_percent(np.median(sizes))} and the mean {_percent(sizes.mean())}"
    return [f"{usual}; the largest is {_percent(sizes.max())}, at step {steps[sizes.argmax()]}.", *comparison.notes]


def _verdict(comparison: Comparison, tolerance: float) -> str:
    (steps, shares), first, other = comparison.difference, comparison.first.label, comparison.other.label
    if not len(steps):
        return f"{other} cannot be compared with {first}: they have no {LOSS} for the same steps."
    if (step := comparison.parting_step(tolerance)) is None:
        return f"{other} stays within {100 * tolerance:g}% of {first} at all {len(steps)} steps compared."
    share, beyond = shares[np.searchsorted(steps, step)], np.count_nonzero(np.abs(shares) > tolerance)
    how = f"its loss is {_percent(abs(share))} {'higher' if share > 0 else 'lower'}"
    return (
        f"{other} parts from {first} at step {step}: {how if np.isfinite(share) else 'one loss is 0 or not finite'}. "
        f"{beyond} of {len(steps)} steps are beyond the --tolerance of {100 * tolerance:g}%."
    )


def summary_lines(runs: Sequence[Run], comparisons: Sequence[Comparison], tolerance: float) -> list[str]:
    lines = []
    for run in runs:
        lines.append(f"{run.label}: " + ", ".join(f"{name} {text}" for name, text in key_figures(run).items()))
        lines += [f"  warning: {note}" for note in run.notes]
    for comparison in comparisons:
        lines += [_verdict(comparison, tolerance), *(f"  {text}" for text in difference_sentences(comparison))]
    return [printable(line) for line in lines]
