"""Which ranks belong together. Pure arithmetic: nothing here starts a process or needs one."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from megatron_npu.errors import ConfigError, raise_config_problems

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
_EXPERT_AXES = {"tp": "etp", "ep": "ep", "dp": "edp", "pp": "pp"}


def divisibility_problems(name: str, value: int, divisor_name: str, divisor: int) -> Iterator[str]:
    """Yields nothing if `divisor` divides `value`, or else a message that says how to change either."""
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
        return _groups({name: getattr(self, name) for name in names}, wanted).tolist()


def _groups(sizes: dict[str, int], wanted: list[str]) -> np.ndarray:
    """A row for each group. `sizes` lists the axes from the one with the most distant ranks."""
    grid = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
    inner = sorted(list(sizes).index(axis) for axis in wanted)
    return np.moveaxis(grid, inner, range(-len(inner), 0)).reshape(-1, math.prod(sizes[axis] for axis in wanted))


class RankGenerator:
    """One grid of ranks from `rank_offset`, for groups of your own. `order` may leave out the axes of size 1."""

    def __init__(self, tp: int, ep: int, dp: int, pp: int, cp: int, order: str, rank_offset: int = 0) -> None:
        self.tp, self.ep, self.dp, self.pp, self.cp, self.rank_offset = tp, ep, dp, pp, cp, rank_offset
        self.name_to_size = {"tp": tp, "pp": pp, "dp": dp, "ep": ep, "cp": cp}
        self.world_size = math.prod(self.name_to_size.values())
        axes = order.lower().split("-")
        axes += [axis for axis, size in self.name_to_size.items() if axis not in axes and size == 1]
        if sorted(axes) != sorted(self.name_to_size):
            raise ConfigError(f"the rank order {order!r} must name each axis above 1 once, of {self.name_to_size}")
        self.order, self.ordered_size = "-".join(axes), [self.name_to_size[axis] for axis in axes]

    def get_mask(self, order: str, token: str) -> list[bool]:
        return [axis in token.split("-") for axis in order.split("-")]

    def get_ranks(self, token: str) -> list[list[int]]:
        """Every set of ranks that differ only along the token's axes, such as "tp" or "dp-cp"."""
        if not set(wanted := token.split("-")) <= set(self.name_to_size):
            raise ConfigError(f"{token!r} names an unknown axis; join any of {', '.join(self.name_to_size)} with -")
        sizes = {axis: self.name_to_size[axis] for axis in self.order.split("-")[::-1]}
        return (_groups(sizes, wanted) + self.rank_offset).tolist()
