"""The cost of a stretch of the model for one micro-batch on one rank, and how such costs combine."""

import dataclasses

import numpy as np

# What adds up over a step: arithmetic, and the bytes that this rank sends in each group.
TOTALS = ("flops", "tp", "cp", "ep", "etp")


def totals(**amounts: float) -> np.ndarray:
    return np.array([amounts.get(name, 0.0) for name in TOTALS])


@dataclasses.dataclass(frozen=True)
class Cost:
    kept: float = 0  # bytes, from the forward pass until the backward pass
    peak: float = 0  # the most bytes at any moment of either pass, those kept included
    forward: np.ndarray = dataclasses.field(default_factory=totals)
    backward: np.ndarray = dataclasses.field(default_factory=totals)

    @classmethod
    def of(cls, kept: float = 0, working: float = 0, flops: float = 0, **sent: float) -> "Cost":
        """An op whose backward pass does twice the arithmetic, and sends as much."""
        return cls(kept, kept + working, totals(flops=flops, **sent), totals(flops=2 * flops, **sent))

    def __add__(self, later: "Cost") -> "Cost":
        """What a later op keeps is gone again when an earlier one runs backward."""
        peak = max(self.peak, self.kept + later.peak)
        return Cost(self.kept + later.kept, peak, self.forward + later.forward, self.backward + later.backward)

    def __mul__(self, times: int) -> "Cost":
        peak = (times - 1) * self.kept + self.peak if times else 0
        return Cost(times * self.kept, peak, times * self.forward, times * self.backward)

    def plus_backward(self, **amounts: float) -> "Cost":
        return dataclasses.replace(self, backward=self.backward + totals(**amounts))

    def recomputed(self, inputs: float, when: bool = True) -> "Cost":
        """Only its `inputs` are kept, and backward starts with another forward pass."""
        return Cost(inputs, max(self.peak, inputs), self.forward, self.forward + self.backward) if when else self


def others_share(ranks: int) -> float:
    """The part of a tensor that a rank sends in an all-gather, a reduce-scatter or an all-to-all."""
    return (ranks - 1) / ranks
