"""The order of each rank's forward and backward passes, and when they run if every stage is equally fast.

Nothing here starts a process or needs one.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from megatron_npu.core.runtime.stage_placement import StagePlacement
from megatron_npu.errors import raise_config_problems

Direction = Literal["forward", "backward"]
_GROUP_FLAG = "--microbatch-group-size-per-virtual-pipeline-stage"


class Pass(NamedTuple):
    """An action: run one micro-batch through one stage."""

    direction: Direction
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"the {self.direction} pass of micro-batch {self.microbatch} on stage {self.stage}"

    def shifted(self, steps: int) -> "Pass":
        """The same pass, that many stages further along its direction."""
        return Pass(self.direction, self.stage + (steps if self.direction == "forward" else -steps), self.microbatch)


def get_schedule_table(
    num_microbatches: int, num_model_chunks: int, microbatch_group_size_per_vp_stage: int
) -> list[tuple[int, int]]:
    """(micro-batch, chunk) in the order of the forward passes: by group, then chunk, then micro-batch."""
    pairs = ((microbatch, chunk) for chunk in range(num_model_chunks) for microbatch in range(num_microbatches))
    return sorted(pairs, key=lambda pair: pair[0] // microbatch_group_size_per_vp_stage)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """1F1B, interleaved if there are several chunks. With one rank it is plain gradient accumulation."""

    ranks: int
    microbatches: int
    chunks: int = 1
    group_size: int | None = None  # default: ranks
    forward_only: bool = False
    variable_shapes: bool = False

    def __post_init__(self) -> None:
        raise_config_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        if self.microbatches < 1:
            yield f"a step needs at least one micro-batch, not {self.microbatches}"
        elif self.chunks > 1 and self._group < self.ranks:
            yield f"{_GROUP_FLAG} is {self._group}; use at least the {self.ranks} ranks of the pipeline"
        elif self.chunks > 1 and (self.microbatches < self._group or 0 < self.microbatches % self._group < self.ranks):
            yield (
                f"virtual stages on {self.ranks} pipeline ranks cannot run {self.microbatches} micro-batches in groups "
                f"of {self._group}; change --global-batch-size so that the micro-batches are a multiple of "
                f"{self._group}, change {_GROUP_FLAG}, or drop the virtual stages"
            )

    @property
    def _group(self) -> int:
        return self.group_size or self.ranks

    @functools.cached_property
    def placement(self) -> StagePlacement:
        return StagePlacement(self.ranks, self.chunks)

    def warm_up(self, rank: int) -> int:
        """The forward passes that a rank runs before it starts to alternate."""
        later, total = self.ranks - 1 - rank, self.microbatches * self.chunks
        wanted = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * self._group
        return total if self.forward_only else min(wanted, total)

    def passes(self, rank: int) -> list[Pass]:
        table, stages = get_schedule_table(self.microbatches, self.chunks, self._group), self.placement.stages_of(rank)
        forwards = [Pass("forward", stages[chunk], index) for index, chunk in table]
        if self.forward_only:
            return forwards
        backwards = [Pass("backward", stages[-1 - chunk], index) for index, chunk in table]
        ahead = self.warm_up(rank)
        steady = [step for pair in zip(forwards[ahead:], backwards, strict=False) for step in pair]
        return forwards[:ahead] + steady + backwards[len(steady) // 2 :]

    def neighbour(self, step: Pass, offset: int) -> Pass | None:
        """The pass that feeds this one (-1), or that it feeds (1). None at an end of the pipeline."""
        other = step.shifted(offset)
        return other if 0 <= other.stage <= self.placement.last_stage else None

    def timeline(self) -> dict[Pass, tuple[int, int]]:
        """When each pass starts and ends, if forward takes 1, backward 2 and a transfer no time."""
        queues, clocks = [self.passes(rank)[::-1] for rank in range(self.ranks)], [0] * self.ranks
        spans: dict[Pass, tuple[int, int]] = {}
        while any(queues):
            placed = len(spans)
            for rank, queue in enumerate(queues):
                while queue and ((source := self.neighbour(queue[-1], -1)) is None or source in spans):
                    step, start = queue.pop(), max(clocks[rank], spans[source][1] if source else 0)
                    clocks[rank] = start + (1 if step.direction == "forward" else 2)
                    spans[step] = start, clocks[rank]
            assert len(spans) > placed, f"the passes of {self} wait for each other"
        return spans
