"""DualPipeV: the order of passes for stages that go out along the ranks and come back."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from megatron_npu.core.pipeline_parallel.orders import Pair, Pass, Schedule, Step, WeightPass
from megatron_npu.core.runtime.stage_placement import VShapedPlacement


@dataclasses.dataclass(frozen=True)
class DualPipeV(Schedule):
    """Takes any number of micro-batches. Fewer than 2 x ranks run the same pattern, without the missing passes."""

    chunks: int = 2
    splits_last_passes: bool = False  # less idle time at the end of a step, for the memory of the deferred tensors

    @functools.cached_property
    def placement(self) -> VShapedPlacement:
        return VShapedPlacement(self.ranks, self.chunks)

    def _group_problems(self) -> Iterator[str]:
        yield from ()  # its micro-batches form no groups

    def shared_settings(self) -> dict[str, int]:
        return super().shared_settings() | {"the kind of schedule": 1 + self.splits_last_passes}

    def warm_up(self, rank: int) -> int:
        return 2 * (self.microbatches if self.forward_only else min(self.microbatches, self.ranks))

    def idle_time(self) -> float:
        return _idle_time(dataclasses.replace(self, microbatches=min(self.microbatches, 2 * self.ranks)))

    def _pattern(self, rank: int) -> list[str]:
        """The rank's steps as words, in which a digit is the chunk and `&` joins a pair.

        F is a forward pass and B a backward pass. I is a backward pass that computes only its input's gradient, and W
        computes the weight gradients of the oldest such pass.
        """
        later, count = self.ranks - 1 - rank, max(self.microbatches, 2 * self.ranks)
        filling = ["F0"] * 2 * later + ["F0", "F1"] * (rank + 1) + ["I1", "W", "F1"] * later
        steady = ["F0&B1", "F1&B0"] * (count - 2 * self.ranks + rank + 1) + ["B1", "F1&B0"] * later
        if not later:  # the other ranks are waiting for this backward pass, so it is not slowed by a partner
            steady[:1] = ["F0", "B1"]
        draining = ["B1", "B0"] * (rank + 1)
        if not self.splits_last_passes:
            return filling + steady + draining + ["B0"] * later
        draining[rank + 1 :] = [word.replace("B", "I") for word in draining[rank + 1 :]]
        return filling + steady + draining + ["W", "I0"] * later + ["W"] * (rank + 1)

    def steps(self, rank: int) -> list[Step]:
        stages, steps = self.placement.stages_of(rank), list[Step]()
        counters: dict[tuple[str, int], Iterator[int]] = collections.defaultdict(itertools.count)
        deferred: collections.deque[Pass] = collections.deque()

        def next_pass(word: str) -> Pass:
            step = Pass("forward" if word[0] == "F" else "backward", stages[int(word[1])], 0)
            step = step._replace(microbatch=next(counters[step.direction, step.stage]))
            if word[0] == "I":
                deferred.append(step)
            return step

        def is_wanted(step: Pass) -> bool:
            return step.microbatch < self.microbatches and (step.direction == "forward" or not self.forward_only)

        for word in self._pattern(rank):
            if word == "W":
                steps += map(WeightPass, filter(is_wanted, [deferred.popleft()]))
                continue
            wanted = list(filter(is_wanted, [next_pass(part) for part in word.split("&")]))
            steps += [Pair(*wanted)] if len(wanted) == 2 and self.has_pairs else wanted
        return steps


@functools.lru_cache(maxsize=64)
def _idle_time(schedule: DualPipeV) -> float:
    return max(end for _, end in schedule.timeline().values()) - schedule.busy_time()
