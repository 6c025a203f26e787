"""Finds slow ranks from the timings of all ranks. Nothing here reads a clock or talks to a rank.

All ranks take equally long over a step, as they wait for each other. So only the time that a rank spends outside its
waits is judged. It is compared with that of its peers, the ranks of the same pipeline stage.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from megatron_npu.training.metrics.record import Event
from megatron_npu.training.metrics.work import BATCH_WORK

COMPUTE = ("forward", "backward", "optimizer")
_GRADIENT_GROUPS = ("dp-cp", "edp")
BULK_GROUPS = ("tp", "etp", "cp", "ep", "etp-ep", *_GRADIENT_GROUPS)  # large transfers, which reveal a slow link
# In seconds. "starved" is spent waiting for a CPU core, "start" launching transfers, "world" waiting for all ranks,
# and a group's name waiting for that group.
TIMES = ("step", "starved", "data", *COMPUTE, "start", "world", *BULK_GROUPS)
WORK = (*BATCH_WORK, "expert rows")

_SHARE_OF_STEP = 0.05  # a rank that is late by less is not named
_BESIDE_EXPERTS = 0.25  # the least that a rank computes beside its experts, as a share of their mean work
_BUSY_ROWS, _BUSY_TIME = 1.5, 1.1  # busy experts get this many times their peers' rows, and take this much longer
_MOST_NAMED = 8


class Tolerance(NamedTuple):
    """How much longer than expected a healthy rank may take: some seconds, on top of a factor."""

    seconds: float
    peer: float
    other_stage: float
    link: float


ACCELERATOR, CPU = Tolerance(0.002, 1.05, 1.5, 2.0), Tolerance(0.06, 1.3, 2.0, 4.0)


class Stage(NamedTuple):
    """A rank's part of the model."""

    number: int = 0
    sizes: Sequence[float] = ()  # measures of its work, such as FLOPs and weights; its time is some mixture of them
    backward_has_waits: bool = False  # the time of the backward pass includes some waits


@dataclasses.dataclass(frozen=True)
class Timings:
    figures: Mapping[str, np.ndarray]  # each of TIMES and WORK, as [ranks, steps]
    groups: Mapping[str, np.ndarray]  # for each of BULK_GROUPS, the first rank of each rank's group, or -1
    hosts: Sequence[str]
    stages: Sequence[Stage]


def judge(timings: Timings, tolerance: Tolerance) -> list[Event]:
    """An event for each slow rank or link, the worst first, and then for each rank with busy experts."""
    analysis = _Analysis(timings, tolerance)
    # A late rank makes the others' transfers long, so links are suspected only if no rank is late by itself.
    slow = [*analysis.slow_in_compute(), *analysis.slow_in_data()]
    slow = slow or list(analysis.slow_in_transfers()) or list(analysis.slow_groups())
    named = {rank for _, event in slow for rank in event.details["ranks"]}
    busy = [finding for finding in analysis.busy_experts() if named.isdisjoint(finding[1].details["ranks"])]
    return [event for found in (slow, busy) for _, event in sorted(found, key=lambda each: -each[0])[:_MOST_NAMED]]


_Finding = tuple[float, Event]  # the seconds that it costs in a step


def _low_median(values: np.ndarray) -> np.ndarray:
    """Over the first axis. Of two values it takes the lower, so that a slow rank is never compared with itself."""
    return np.quantile(values, 0.5, axis=0, method="lower")


def _in_most_steps(values: np.ndarray) -> np.ndarray:
    """The value that at least three steps in four reach, so that a single pause decides nothing."""
    return np.quantile(values, 0.25, axis=-1, method="lower")


def _ms(seconds: np.ndarray) -> str:
    return f"{1000 * seconds.mean():.1f} ms"


class _Analysis:
    def __init__(self, timings: Timings, tolerance: Tolerance) -> None:
        self.timings, self.tolerance, self.figures = timings, tolerance, timings.figures
        stages = np.array([stage.number for stage in timings.stages])
        self.peers = [np.flatnonzero(stages == stage) for stage in np.unique(stages)]
        self.parts = [part for part in COMPUTE if part != "backward" or not timings.stages[0].backward_has_waits]
        self.compute = np.sum([self.figures[part] for part in self.parts], axis=0)
        self.floor = np.maximum(tolerance.seconds, _SHARE_OF_STEP * _low_median(self.figures["step"]))
        # Whoever waits for a rank also waits while that rank has no core.
        self.wait_floor = self.floor + self.figures["starved"].max(0)
        rows = self.figures["expert rows"]
        self.batch_ratio = np.max([self._work_ratio(self.figures[name]) for name in BATCH_WORK], axis=0)
        self.rows_ratio = self._work_ratio(rows + _BESIDE_EXPERTS * rows.mean(0))
        self.work_ratio = np.maximum(self.batch_ratio, self.rows_ratio)

    def _of_peers(self, values: np.ndarray) -> np.ndarray:
        usual = np.empty_like(values)
        for ranks in self.peers:
            usual[ranks] = _low_median(values[ranks])
        return usual

    def _work_ratio(self, work: np.ndarray) -> np.ndarray:
        """How many times its peers' work each rank has, or 1 if it has no more."""
        work = np.where(work > 0, work, work.max(0))  # a rank that gets its batch from another has counted none
        return np.maximum(work / np.maximum(self._of_peers(work), 1), 1)

    def _from_other_stages(self, rank: int, part: str) -> np.ndarray:
        """For a rank without a peer: the seconds that the other stages' speed leads one to expect at most."""
        sizes = np.array([stage.sizes for stage in self.timings.stages], dtype=float).clip(min=1)
        others = np.arange(len(sizes)) != rank
        theirs = self.figures[part][others]
        expected = theirs * (sizes[rank] / sizes[others]).max(1, initial=1)[:, None]
        if part == "forward":  # real work shows in the backward pass too, which gives a closer bound
            backward = self.figures["backward"]
            by_backward = backward[rank] * np.maximum(theirs / backward[others].clip(min=1e-9), 1)
            expected = np.clip(by_backward, theirs, expected)
        return _low_median(expected)

    def _slow(self, rank: int, cause: str, cost: np.ndarray, evidence: str) -> _Finding:
        host, where = self.timings.hosts[rank], "a link" if cause == "link" else cause
        message = f"rank {rank} on {host} is slow in {where}: {evidence}"
        return cost.mean(), Event("straggler", message, {"cause": cause, "ranks": [rank], "hosts": [host]})

    def slow_in_compute(self) -> Iterator[_Finding]:
        margin, excess, late = np.full(len(self.compute), self.tolerance.peer), *np.zeros((2, *self.compute.shape))
        alone = [ranks[0] for ranks in self.peers if len(ranks) == 1 < len(self.peers)]
        margin[alone] = self.tolerance.other_stage
        for part in self.parts:
            expected = self._of_peers(self.figures[part]) * self.work_ratio
            for rank in alone:
                expected[rank] = self._from_other_stages(rank, part)
            excess += (self.figures[part] - margin[:, None] * expected).clip(min=0)
            late += (self.figures[part] - expected).clip(min=0)
        for rank in np.flatnonzero(_in_most_steps(excess - self.floor) > 0).tolist():
            evidence = f"it takes {_ms(self.compute[rank])} a step, {_ms(late[rank])} more than its work explains"
            yield self._slow(rank, "compute", late[rank], evidence)

    def slow_in_data(self) -> Iterator[_Finding]:
        """Loader processes deliver in bursts, so here the mean counts, if more than one step is late."""
        seconds = self.figures["data"]
        if not (reads := seconds.any(1)).any():
            return
        usual = _low_median(seconds[reads])
        excess = seconds - self.tolerance.other_stage * usual * self.batch_ratio - self.floor
        for rank in np.flatnonzero((excess.mean(1) > 0) & ((excess > 0).sum(1) > 1)).tolist():
            evidence = f"it waits {_ms(seconds[rank])} a step for its samples, and the others {_ms(usual)}"
            yield self._slow(rank, "data", seconds[rank] - usual, evidence)

    def slow_in_transfers(self) -> Iterator[_Finding]:
        """A rank that is slow to start its transfers, or that gets its gradients last and keeps all others waiting."""
        start, world = self.figures["start"], self.figures["world"]
        waits = np.sum([self.figures[name] for name in _GRADIENT_GROUPS], axis=0)
        starts_late = start - self.tolerance.link * self._of_peers(start)
        leaves_late = np.minimum(waits - self._of_peers(waits), -self._of_peers(-world) - world)
        late = np.maximum(starts_late, leaves_late)
        excess = np.maximum(starts_late - self.floor, leaves_late - self.wait_floor)
        for rank in np.flatnonzero(_in_most_steps(excess) > 0).tolist():
            evidence = f"its transfers hold up the others for {_ms(late[rank])} a step"
            yield self._slow(rank, "link", late[rank], evidence)

    def _slow_groups_of(self, name: str, peers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each slow group: its ranks, its seconds, and the usual seconds."""
        firsts = self.timings.groups[name][peers]
        groups = [peers[firsts == first] for first in np.unique(firsts[firsts >= 0])]
        # The member that comes last waits for nothing but the transfer itself.
        seconds = np.array([self.figures[name][ranks].min(0) for ranks in groups])
        for ranks, own in zip(groups, seconds, strict=True) if len(groups) > 1 else ():
            allowed = self.tolerance.link * (usual := _low_median(seconds)) * self.work_ratio[ranks].max(0)
            if _in_most_steps(own - allowed - self.wait_floor) > 0:
                yield ranks, own, usual

    def slow_groups(self) -> Iterator[_Finding]:
        """Groups that are slower than others of their kind. If they share exactly one rank, that rank is the cause."""
        found = [(name, *each) for name in BULK_GROUPS for p in self.peers for each in self._slow_groups_of(name, p)]
        shared = set.intersection(*(set(ranks.tolist()) for _, ranks, _, _ in found)) if found else set()
        for name, ranks, own, usual in found:
            evidence = f"transfers take {_ms(own)} a step, and {_ms(usual)} in the other {name} groups"
            if len(shared) == 1:
                yield self._slow(shared.pop(), "link", own - usual, f"its {name} group's {evidence}")
                return
            hosts = list(dict.fromkeys(self.timings.hosts[rank] for rank in ranks))
            place = f"the {name} group of {len(ranks)} ranks from {ranks[0]} to {ranks[-1]}"
            on = ", ".join(hosts[:_MOST_NAMED]) + " and more" * (len(hosts) > _MOST_NAMED)
            message = f"a link is slow in {place}, on {on}: its {evidence}"
            details = {"cause": "link", "ranks": ranks.tolist(), "hosts": hosts}
            yield (own - usual).mean(), Event("straggler", message, details)

    def busy_experts(self) -> Iterator[_Finding]:
        usual, rows = self._of_peers(self.compute), self.figures["expert rows"]
        usual_rows = self._of_peers(rows)
        is_lopsided = (rows > _BUSY_ROWS * usual_rows) & (self.compute > _BUSY_TIME * usual)
        is_late = (rows > usual_rows) & (self.compute > self.tolerance.peer * usual * self.batch_ratio + self.floor)
        for rank in np.flatnonzero(_in_most_steps((is_lopsided | is_late).astype(int))).tolist():
            host = self.timings.hosts[rank]
            message = (
                f"rank {rank} on {host} has busy experts, which get {rows[rank].mean():.0f} rows a step against "
                f"{usual_rows[rank].mean():.0f} elsewhere. That explains why it takes {_ms(self.compute[rank])} and "
                f"the others {_ms(usual[rank])}; balance the router"
            )
            details = {"ranks": [rank], "hosts": [host]}
            yield (self.compute[rank] - usual[rank]).mean(), Event("busy-experts", message, details)
