"""A schedule as a list of actions for each rank: passes, and the posts and waits of the transfers between them.

Each rank's list follows one global order of the pipeline's events, in which a send and its receive are a single event.
So the lists cannot deadlock even if every transfer blocks. A transfer does block when it connects a device's
communicator, when it has a header, and when the whole device is synchronised.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from megatron_npu.core.pipeline_parallel.orders import Pair, Pass, Schedule, Step, WeightPass, passes_of


class Transfer(NamedTuple):
    """One end of the message that carries a pass's result to the next stage in its direction."""

    is_send: bool
    source: Pass
    has_header: bool  # then posting the receive blocks until the header is there

    @property
    def target(self) -> Pass:
        return self.source.shifted(1)


@dataclasses.dataclass(frozen=True)
class Post:
    transfers: tuple[Transfer, ...]


@dataclasses.dataclass(frozen=True)
class Wait:
    transfers: tuple[Transfer, ...]


Action = Step | Post | Wait
_Moment = tuple[float, int, int]  # the time on the timeline; ties go by rank, and then by phase
_RELEASE, _RECEIVE, _RUN, _POST_FORWARD, _POST_BACKWARD, _AFTER_POSTS = range(6)
_POST = {"forward": _POST_FORWARD, "backward": _POST_BACKWARD}
_timeline = functools.lru_cache(maxsize=4)(Schedule.timeline)


def _transfer(schedule: Schedule, source: Pass, is_send: bool) -> Transfer:
    # A gradient has the shape of what was sent, so it needs no header.
    has_header = source.direction == "forward" and (source.microbatch == 0 or schedule.variable_shapes)
    return Transfer(is_send, source, has_header)


def _events(schedule: Schedule, rank: int) -> Iterator[tuple[_Moment, Action]]:
    spans, steps, rank_of = _timeline(schedule), schedule.steps(rank), schedule.placement.rank_of
    starts = [spans[step][0] for step in steps]

    def remote_neighbour(own: Pass, offset: int) -> Pass | None:
        """Two stages in a row on one rank need no transfer."""
        other = schedule.neighbour(own, offset)
        return other if other and rank_of(other.stage) != rank else None

    sources = {own: source for step in steps for own in passes_of(step) if (source := remote_neighbour(own, -1))}
    receives = {own: _transfer(schedule, source, is_send=False) for own, source in sources.items()}
    # A step is ordered by its end time, so that receives are posted before it for what is sent while it runs.
    # If a header is sent then, the step is ordered by its start, because posting that receive would block it.
    headers = (spans[receive.source][1] for receive in receives.values() if receive.has_header)
    running = ((bisect.bisect_left(starts, time) - 1, time) for time in headers)
    early = {steps[index] for index, time in running if index >= 0 and time <= spans[steps[index]][1]}
    moments = [(spans[step][0], schedule.ranks) if step in early else (spans[step][1], rank) for step in steps]

    for step, moment in zip(steps, moments, strict=True):
        yield (*moment, _RUN), step
        if isinstance(step, Pair):
            yield (spans[step][1], rank, _AFTER_POSTS), WeightPass(step.backward)
        for own in passes_of(step):
            phase = _POST[own.direction]
            if receive := receives.get(own):
                yield (spans[receive.source][1], rank_of(receive.source.stage), phase), Post((receive,))
                yield (*moment, _RECEIVE), Wait((receive,))
            if target := remote_neighbour(own, 1):
                send = _transfer(schedule, own, is_send=True)
                yield (spans[own][1], rank, phase), Post((send,))
                # Waiting for a send frees its tensors. It comes after the receiver has used them, so it never blocks.
                later = bisect.bisect_left(starts, spans[target][1])
                last = max(spans[target][1], spans[steps[-1]][1]) + 1, rank
                yield (*(moments[later] if later < len(steps) else last), _RELEASE), Wait((send,))


@functools.lru_cache(maxsize=64)
def actions_of(schedule: Schedule, rank: int) -> tuple[Action, ...]:
    ordered = (action for _, action in sorted(_events(schedule, rank), key=lambda event: event[0]))
    actions: list[Action] = []
    for kind, run in itertools.groupby(ordered, type):
        if kind is Post or kind is Wait:
            actions.append(kind(tuple(action.transfers[0] for action in run if isinstance(action, Post | Wait))))
        else:
            actions += run
    return tuple(actions)
