"""The order of each rank's forward and backward passes, and when they run if every stage is equally fast.

Nothing here starts a process or needs one.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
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


class Pair(NamedTuple):
    """An action: run two passes as one. It starts when both have their inputs, and both results leave at its end."""

    forward: Pass
    backward: Pass


class WeightPass(NamedTuple):
    """An action: compute the weight gradients that a backward pass has deferred."""

    backward: Pass

    def __str__(self) -> str:
        return f"the weight gradients of {self.backward}"


Step = Pass | Pair | WeightPass


class Durations(NamedTuple):
    """A stage's times. A backward pass takes `inputs` + `weights`. A pair takes `saved` less than its passes."""

    forward: float = 1
    inputs: float = 1
    weights: float = 1
    saved: float = 0


def passes_of(step: object) -> tuple[Pass, ...]:
    return (step,) if isinstance(step, Pass) else tuple(step) if isinstance(step, Pair) else ()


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
    paired: bool = False  # whether pairs are requested; `has_pairs` says whether the schedule has any

    def __post_init__(self) -> None:
        raise_config_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        if self.microbatches < 1:
            yield f"a step needs at least one micro-batch, not {self.microbatches}"
        elif self.chunks > 1:
            yield from self._group_problems()

    def _group_problems(self) -> Iterator[str]:
        if self._group < self.ranks:
            yield f"{_GROUP_FLAG} is {self._group}; use at least the {self.ranks} ranks of the pipeline"
        elif self.microbatches < self._group or 0 < self.microbatches % self._group < self.ranks:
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

    @property
    def has_pairs(self) -> bool:
        """Plain 1F1B has none: neighbouring ranks would wait for each other, unless they kept twice the activations."""
        return self.paired and not self.forward_only and (self.ranks == 1 or self.chunks > 1)

    def shared_settings(self) -> dict[str, int]:
        """What all ranks must agree on, or a rank would wait for a message that never comes."""
        return {
            "num_microbatches": self.microbatches,
            "forward_only": int(self.forward_only),
            "variable_seq_lengths": int(self.variable_shapes),
            "the number of chunks": self.chunks,
            "the micro-batch group size": self._group,
            "the pairing of passes": int(self.has_pairs),
            "the kind of schedule": 0,
        }

    def busy_time(self) -> float:
        """The time that a rank computes in a training step, with the default `Durations`."""
        return 3 * self.microbatches * self.chunks

    def idle_time(self) -> float:
        """The pipeline bubble: the time that a rank waits in a training step, with the default `Durations`."""
        return 3 * (self.ranks - 1)

    def warm_up(self, rank: int) -> int:
        """The forward passes that a rank runs before it starts to alternate."""
        later, total = self.ranks - 1 - rank, self.microbatches * self.chunks
        wanted = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * self._group
        # One more, so that the last stage does not pair a micro-batch with itself.
        return total if self.forward_only else min(wanted + self.has_pairs, total)

    def steps(self, rank: int) -> list[Step]:
        table, stages = get_schedule_table(self.microbatches, self.chunks, self._group), self.placement.stages_of(rank)
        forwards = [Pass("forward", stages[chunk], index) for index, chunk in table]
        if self.forward_only:
            return [*forwards]
        backwards = [Pass("backward", stages[-1 - chunk], index) for index, chunk in table]
        ahead = self.warm_up(rank)
        pairs = list(map(Pair, forwards[ahead:], backwards))
        steady = pairs if self.has_pairs else [step for pair in pairs for step in pair]
        return [*forwards[:ahead], *steady, *backwards[len(pairs) :]]

    def passes(self, rank: int) -> list[Pass]:
        return [each for step in self.steps(rank) for each in passes_of(step)]

    def split_passes(self, rank: int) -> set[Pass]:
        """The backward passes that give only their input's gradient, and leave the rest to a `WeightPass`."""
        return {step.backward for step in self.steps(rank) if isinstance(step, WeightPass)}

    def neighbour(self, step: Pass, offset: int) -> Pass | None:
        """The pass that feeds this one (-1), or that it feeds (1). None at an end of the pipeline."""
        other = step.shifted(offset)
        return other if 0 <= other.stage <= self.placement.last_stage else None

    def timeline(
        self, durations: Callable[[int], Durations] = lambda stage: Durations()
    ) -> dict[Step, tuple[float, float]]:
        """When each step and each pass starts and ends, given each stage's durations, if transfers take no time."""
        queues, clocks = [self.steps(rank)[::-1] for rank in range(self.ranks)], [0.0] * self.ranks
        split = {step.backward for queue in queues for step in queue if isinstance(step, WeightPass)}
        spans: dict[Step, tuple[float, float]] = {}

        def duration(step: Step) -> float:
            if isinstance(step, Pair):
                return duration(step.forward) + duration(step.backward) - durations(step.forward.stage).saved
            if isinstance(step, WeightPass):
                return durations(step.backward.stage).weights
            own = durations(step.stage)
            return own.forward if step.direction == "forward" else own.inputs + own.weights * (step not in split)

        while any(queues):
            placed = len(spans)
            for rank, queue in enumerate(queues):
                while queue:
                    sources = [source for each in passes_of(queue[-1]) if (source := self.neighbour(each, -1))]
                    if not all(source in spans for source in sources):
                        break
                    step, start = queue.pop(), max([clocks[rank], *(spans[source][1] for source in sources)])
                    clocks[rank] = start + duration(step)
                    spans.update(dict.fromkeys((step, *passes_of(step)), (start, clocks[rank])))
            assert len(spans) > placed, f"the passes of {self} wait for each other"
        return spans
