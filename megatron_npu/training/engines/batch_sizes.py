"""The size of each step's global batch, which `--rampup-batch-size` makes a function of the samples consumed."""

import argparse
import dataclasses
from collections.abc import Iterator

from megatron_npu.errors import ConfigError, named


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    """From `start`, the size grows by `increment` at even intervals, and is `full` after `ramp_samples`."""

    full: int
    start: int
    increment: int = 1
    ramp_samples: int = 0

    @classmethod
    def of(cls, args: argparse.Namespace) -> "BatchSizes":
        full, ramp, flag = args.global_batch_size, args.rampup_batch_size, named("--rampup-batch-size")
        if not ramp:
            return cls(full, full)
        if len(ramp) != 3 or min(ramp[:2]) < 1 or ramp[2] < 0:
            raise ConfigError(
                f"{flag} is {ramp}; give the first size, its increment, and the samples that the ramp lasts"
            )
        if not args.train_samples:
            raise ConfigError(f"with {flag}, steps differ in size; give the run's length as {named('--train-samples')}")
        if ramp[0] > full or (full - ramp[0]) % ramp[1]:
            raise ConfigError(
                f"{flag} does not lead from {ramp[0]} to the global batch of {full} in steps of {ramp[1]}; change one"
            )
        return cls(full, *ramp)

    def sizes(self) -> range:
        return range(self.start, self.full + 1, self.increment)

    def require_multiples_of(self, per_round: int) -> None:
        if odd := next((size for size in self.sizes()[:2] if size % per_round), None):
            raise ConfigError(
                f"{named('--rampup-batch-size')} gives a batch of {odd}, and the data-parallel ranks take {per_round} "
                f"samples at a time; make the first size and the increment multiples of {per_round}"
            )

    def at(self, consumed: int) -> int:
        if consumed >= self.ramp_samples:
            return self.full
        return self.sizes()[consumed * (len(self.sizes()) - 1) // self.ramp_samples]

    def _stretches(self, consumed: int, end: int) -> Iterator[tuple[int, int]]:
        """(batch size, number of steps) for the steps that end by sample `end`."""
        while steps := max(end - consumed, 0) // (size := self.at(consumed)):
            if size < self.full:
                grows_at = -(-(self.sizes().index(size) + 1) * self.ramp_samples // (len(self.sizes()) - 1))
                steps = min(steps, -(-(grows_at - consumed) // size))
            yield size, steps
            consumed += size * steps

    def steps_until(self, consumed: int, end: int) -> int:
        return sum(steps for _, steps in self._stretches(consumed, end))
