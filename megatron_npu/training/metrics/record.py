"""What the loop hands to its sinks."""

import dataclasses
from typing import Any, Protocol

import numpy as np


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that happened to a run. Only the metrics file gets the `details`."""

    kind: str
    message: str
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Record:
    """A logged step, an evaluation or an event."""

    iteration: int
    samples: int
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    event: Event | None = None
    expert_load: np.ndarray | None = None
    is_final: bool = False  # an evaluation after the last step


class Sink(Protocol):
    """A destination for records, other than the console."""

    def start_after(self, iteration: int) -> None:
        """The run continues from this step, so the sink should drop its records of later steps."""

    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...
