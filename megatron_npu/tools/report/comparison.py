"""How far a run's loss is from the first run's, and the first step at which that exceeds a tolerance."""

import dataclasses

import numpy as np

from megatron_npu.tools.report.runs import LOSS, Run, Series

# Settings that explain a different loss, and by what share each may differ. Older logs round the rate to four digits.
_SETTINGS = {"learning rate": 1e-3, "global batch size": 0.0, "consumed samples": 0.0}


@dataclasses.dataclass(frozen=True)
class Comparison:
    first: Run
    other: Run
    difference: Series  # as a share of the first run's loss; infinite where only one of the two is finite
    notes: list[str]

    def parting_step(self, tolerance: float) -> int | None:
        beyond = self.difference.steps[np.abs(self.difference.values) > tolerance]
        return int(beyond[0]) if len(beyond) else None


def _relative(first: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        shares = (other - first) / np.abs(first)
    shares[np.isfinite(first) != np.isfinite(other)] = np.inf
    shares[(first == other) | ~(np.isfinite(first) | np.isfinite(other))] = 0
    return shares


def _spans(run: Run) -> np.ndarray:
    """For each logged loss, the number of steps that it is the mean of. A lone long gap is only a missing line."""
    if len(run.steps) < 2:
        return np.zeros(len(run.get(LOSS).steps), np.int64)  # unknown
    gaps = np.diff(run.steps)
    before, after = np.append(gaps[0], gaps), np.append(gaps, gaps[-2:].min())
    before[0] = max(run.steps[0], 1)
    spans = np.minimum(before, after)
    # Some versions of Megatron also log step 1, without starting a new interval there.
    spans = np.where(run.steps % spans, after, spans)
    return spans[np.searchsorted(run.steps, run.get(LOSS).steps)]


def _window_means(loss: Series, spans: np.ndarray, ends: np.ndarray, windows: np.ndarray) -> np.ma.MaskedArray:
    """The mean loss over the steps up to each of the indices `ends`. It is masked where the log does not cover them."""
    starts = np.searchsorted(loss.steps, loss.steps[ends] - windows, side="right")
    means, is_whole = loss.values[ends], spans[ends] == windows
    with np.errstate(all="ignore"):
        for place in np.flatnonzero(~is_whole):
            part = slice(starts[place], ends[place] + 1)
            is_whole[place] = spans[part].sum() == windows[place]
            means[place] = loss.values[part] @ spans[part] / windows[place]
    return np.ma.masked_array(means, ~is_whole)


def _loss_difference(first: Run, other: Run) -> tuple[Series, list[str]]:
    """A logged loss is a mean over the log interval, so runs with different intervals are averaged alike first."""
    losses, spans = (first.get(LOSS), other.get(LOSS)), (_spans(first), _spans(other))
    steps, *ends = np.intersect1d(losses[0].steps, losses[1].steps, assume_unique=True, return_indices=True)
    windows = np.lcm(spans[0][ends[0]], spans[1][ends[1]])
    if not windows.all() or np.array_equal(spans[0][ends[0]], spans[1][ends[1]]):
        return Series(steps, _relative(losses[0].values[ends[0]], losses[1].values[ends[1]])), []
    means = [_window_means(*each, windows) for each in zip(losses, spans, ends, strict=True)]
    is_whole = ~(np.ma.getmaskarray(means[0]) | np.ma.getmaskarray(means[1]))
    usual = [int(np.median(each)) for each in spans]
    notes = [f"They log every {usual[0]} and every {usual[1]} steps, so their means over the same steps are compared."]
    shares = _relative(means[0].data[is_whole], means[1].data[is_whole])
    return Series(steps[is_whole], shares), notes * (usual[0] != usual[1])


def _missing_loss_notes(first: Run, other: Run) -> list[str]:
    """A step that was skipped is logged without a loss, and must not pass for agreement."""
    shared, notes = np.intersect1d(first.steps, other.steps, assume_unique=True), []
    for lacking, having in ((first, other), (other, first)):
        steps = np.setdiff1d(np.intersect1d(shared, having.get(LOSS).steps), lacking.get(LOSS).steps)
        if len(steps):
            notes.append(f"{lacking.label} logs no loss at {len(steps)} of the shared steps, first at step {steps[0]}.")
    return notes


def _setting_notes(first: Run, other: Run) -> list[str]:
    notes = {}
    for name, tolerance in _SETTINGS.items():
        ours, theirs = other.get(name), first.get(name)
        steps, left, right = np.intersect1d(ours.steps, theirs.steps, assume_unique=True, return_indices=True)
        values = ours.values[left], theirs.values[right]
        if len(places := np.flatnonzero(np.abs(_relative(values[1], values[0])) > tolerance)):
            form = ".5g" if tolerance else ".0f"
            sides = " against ".join(format(side[places[0]], form) for side in values)
            notes[name] = f"At step {steps[places[0]]} they first differ in {name}: {sides}."
    if "global batch size" in notes:
        notes.pop("consumed samples", None)
    return list(notes.values())


def compare(first: Run, other: Run) -> Comparison:
    difference, notes = _loss_difference(first, other)
    return Comparison(
        first, other, difference, notes + _missing_loss_notes(first, other) + _setting_notes(first, other)
    )
