"""Which ranks belong together. Pure arithmetic: nothing here starts a process or needs one."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from megatron_npu.errors import raise_config_problems

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
_EXPERT_AXES = {"tp": "etp", "ep": "ep", "dp": "edp", "pp": "pp"}


def divisibility_problems(name: str, value: int, divisor_name: str, divisor: int) -> Iterator[str]:
    """Nothing if `divisor` divides `value`; otherwise a sentence with both ways out."""
    if divisor > 0 and value % divisor:
        fitting = [str(d) for d in range(1, min(value, 4 * divisor) + 1) if value % d == 0][-8:]
        yield (
            f"{name} {value} is not divisible by {divisor_name} {divisor}; "
            f"change the first to a multiple of {divisor}, or the second to {' or '.join(fitting)}"
        )


@dataclasses.dataclass(frozen=True)
class Topology:
    """Two grids over the same ranks: tp x cp x dp x pp for dense layers, and etp x ep x edp x pp for experts.

    `order` lists the axes from the one with adjacent ranks to the one with the most distant.
    """

    world_size: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int | None = None
    order: str = DEFAULT_ORDER

    def __post_init__(self) -> None:
        raise_config_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        if min(self.world_size, self.tp, self.pp, self.cp, self.ep, self.etp) < 1:
            yield f"every parallel size must be 1 or more, not {self}"
            return
        if sorted(self.order.split("-")) != sorted(DEFAULT_ORDER.split("-")):
            yield f"the rank order {self.order!r} must name each axis once, as {DEFAULT_ORDER!r} does"
            return
        pipeline = {"--pipeline-model-parallel-size": self.pp}
        for sizes in (
            {"--tensor-model-parallel-size": self.tp, "--context-parallel-size": self.cp, **pipeline},
            {"--expert-tensor-parallel-size": self.etp, "--expert-model-parallel-size": self.ep, **pipeline},
        ):
            if self.world_size % (needed := math.prod(sizes.values())):
                product = " x ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1)
                yield (
                    f"the world size {self.world_size} is not divisible by {product}; "
                    f"start a multiple of {needed} ranks, or lower the parallel size"
                )
                return
        if self.pp > 1 and not self.order.endswith("pp") and self.dp != self.edp:
            yield f"with the rank order {self.order!r} experts and dense layers get different pipelines; put pp last"

    @property
    def etp(self) -> int:
        return self.tp if self.expert_tp is None else self.expert_tp

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        return self.world_size // (self.etp * self.ep * self.pp)

    def groups(self, axes: str) -> list[list[int]]:
        """Every set of ranks that differ only along `axes`, such as "tp", "dp-cp" or "etp-ep"."""
        wanted, order = axes.split("-"), self.order.split("-")[::-1]
        if {"etp", "ep", "edp"}.isdisjoint(wanted):
            names = [axis for axis in order if axis != "ep"]
        else:
            names = [_EXPERT_AXES[axis] for axis in order if axis != "cp"]
        grid = np.arange(self.world_size).reshape([getattr(self, name) for name in names])
        inner = sorted(names.index(axis) for axis in wanted)
        grid = np.moveaxis(grid, inner, range(-len(inner), 0))
        return grid.reshape(-1, math.prod(getattr(self, axis) for axis in wanted)).tolist()
