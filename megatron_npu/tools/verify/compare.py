"""Compares every rank's record with the serial one, in the order in which a fault would spread."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_npu.tools.verify.record import NORM, Piece, Record

# Relative errors in the L2 norm. Rounding in fp32 stays some 50 times below these, and 10 times below the slopes'.
TOLERANCES = {"initial weight": 1e-6, "figure": 2e-5, "gradient": 2e-4, "update": 2e-3}
TOLERANCES |= {"other figure": 2e-4, "slope": 5e-3, "random slope": 2e-2}
TOLERANCES |= {"MXFP8 figure": 2e-2, "MXFP8 gradient": 0.1}  # other blocks of tokens move a gradient by 0.02
_NOISE_FLOOR = 1e-4  # of the largest tensor's size: some gradients are zero but for rounding


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    name: str
    error: float
    detail: str

    @property
    def differs(self) -> bool:
        return not self.error <= TOLERANCES[self.kind]

    def __str__(self) -> str:
        what = self.name if self.kind.endswith("figure") else f"the {self.kind} of {self.name}"
        return f"{what} differs{f' in step {self.step}' if self.step else ''}: {self.detail}"


def assemble(pieces: Sequence[Piece]) -> dict[str, np.ndarray]:
    wholes = {piece.name: np.zeros(piece.global_shape) for piece in pieces}
    for piece in pieces:
        wholes[piece.name][piece.region] = piece.values
    return wholes


def in_backward_order(names: Sequence[str]) -> list[str]:
    """From the loss towards the embedding, so that the first tensor that differs is the nearest to the cause."""
    backwards = names[::-1]  # the sort is stable
    depth = {name: int(match[1]) for name in names if (match := re.match(r"decoder\.layers\.(\d+)\.", name))}
    return sorted(backwards, key=lambda name: (name.startswith("embedding."), -depth.get(name, np.inf)))


def _compare_tensors(
    kind: str,
    step: int,
    by_rank: Sequence[Sequence[Piece]],
    expected: dict[str, np.ndarray],
    origin: dict[str, np.ndarray] | None = None,
) -> Iterator[Finding]:
    """Each replica is compared. With an `origin`, errors are measured against the distance from it."""
    found: dict[str, list[tuple[int, Piece]]] = {name: [] for name in expected}
    for rank, pieces in enumerate(by_rank):
        for piece in pieces:
            found.setdefault(piece.name, []).append((rank, piece))
    starts = origin or {name: np.zeros_like(whole) for name, whole in expected.items()}
    sizes = {name: float(np.linalg.norm(whole - starts[name])) for name, whole in expected.items()}
    floor = _NOISE_FLOOR * max(sizes.values()) + 1e-30
    for name in in_backward_order(list(found)):
        if name not in expected or any(piece.global_shape != expected[name].shape for _, piece in found[name]):
            yield Finding(kind, step, name, np.inf, "the serial model has no tensor of this name and shape")
            continue
        is_covered, worst = np.zeros(expected[name].shape, bool), Finding(kind, step, name, 0, "")
        for rank, piece in found[name]:
            is_covered[piece.region] |= piece.is_held
            start = starts[name][piece.region]
            ours, serial = ((x - start)[piece.is_held] for x in (piece.values, expected[name][piece.region]))
            error = float(np.linalg.norm(ours - serial)) / max(sizes[name], floor)
            if not error <= worst.error and not np.isnan(worst.error):
                ratio = np.linalg.norm(ours) / (np.linalg.norm(serial) + 1e-30)
                detail = (
                    f"relative error {error:.1e} on rank {rank}, where its norm is {ratio:.4g} times the serial one"
                )
                worst = Finding(kind, step, name, error, detail)
        yield worst if is_covered.all() else Finding(kind, step, name, np.inf, "no rank holds some of its elements")


def _compare_figures(step: int, by_rank: Sequence[dict[str, float]], expected: dict[str, float]) -> Iterator[Finding]:
    for name, serial in expected.items():
        values = np.array([figures[name] for figures in by_rank if name in figures] or [np.nan])
        value = values[np.abs(values - serial).argmax()]
        is_loss = "loss" in name or name == NORM
        size = max(abs(serial), not is_loss) or 1  # any other figure may be a small difference of large sums
        kind = "figure" if is_loss or name.startswith("rewards/") else "other figure"
        yield Finding(kind, step, name, abs(value - serial) / size, f"{value:.7g}, not {serial:.7g}")


def _are_of_one_scale(first: np.ndarray, second: np.ndarray) -> bool:
    """The norms of two draws of n values differ by a share of about n^-0.5. A few values tell nothing."""
    count, (less, more) = len(np.unique(first)), sorted(float(np.linalg.norm(each)) for each in (first, second))
    return count < 64 or more <= less * math.exp(6 / math.sqrt(count))


def other_initial_weights(records: Sequence[Record], serial: Record) -> dict[str, np.ndarray]:
    """The serial values of the tensors that start otherwise on this layout, but at one scale and on all replicas."""
    by_rank, origin = [record.initial_weights for record in records], assemble(serial.initial_weights)
    findings = _compare_tensors("initial weight", 0, by_rank, origin)
    names = {finding.name for finding in findings if finding.differs and math.isfinite(finding.error)}
    by_rank = [[piece for piece in pieces if piece.name in names] for pieces in by_rank]
    own = assemble([piece for pieces in by_rank for piece in pieces])
    among_replicas = _compare_tensors("initial weight", 0, by_rank, own) if names else ()
    agreeing = (finding.name for finding in among_replicas if not finding.differs)
    return {name: origin[name] for name in agreeing if _are_of_one_scale(origin[name], own[name])}


def compare(records: Sequence[Record], serial: Record) -> Iterator[Finding]:
    origin = assemble(serial.initial_weights)
    yield from _compare_tensors("initial weight", 0, [record.initial_weights for record in records], origin)
    for number, expected in enumerate(serial.steps, 1):
        steps = [record.steps[number - 1] for record in records]
        gradients = assemble(expected.gradients)
        # Not the serial run's own figure, which a fault that all layouts share would spoil too.
        true_norm = math.hypot(*map(np.linalg.norm, gradients.values()))
        figures = {**expected.figures, NORM: true_norm}
        *losses, norm = _compare_figures(number, [step.figures for step in steps], figures)
        yield from losses
        yield from _compare_tensors("gradient", number, [step.gradients for step in steps], gradients)
        yield norm
        yield from _compare_tensors("update", number, [s.weights for s in steps], assemble(expected.weights), origin)
