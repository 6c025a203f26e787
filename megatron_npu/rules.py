"""The vocabulary of the rule table in `features.py`: a setting requires, excludes or implies another."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from megatron_npu.options import flag_of_name


@dataclasses.dataclass(frozen=True)
class Condition:
    """Something true or false of a config, and how a user would write it."""

    text: str
    holds: Callable[[Any], object]

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(f"{self.text} with {other.text}", lambda c: self.holds(c) and other.holds(c))

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(f"{self.text} or {other.text}", lambda c: self.holds(c) or other.holds(c))


def _setting(config: Any, name: str) -> Any:
    return getattr(config.features if hasattr(config.features, name) else config, name)


def given(name: str, text: str | None = None) -> Condition:
    """A switch is on, or a value is set."""
    return Condition(
        text or flag_of_name(name), lambda c: (value := _setting(c, name)) is not None and value is not False
    )


def equals(name: str, *values: object) -> Condition:
    return Condition(f"{flag_of_name(name)} {' or '.join(map(str, values))}", lambda c: _setting(c, name) in values)


def above(name: str, bound: int) -> Condition:
    return Condition(f"{flag_of_name(name)} above {bound}", lambda c: _setting(c, name) > bound)


@dataclasses.dataclass(frozen=True)
class Requires:
    when: Condition
    needed: Condition

    def check(self, config: Any) -> Iterator[str]:
        if self.when.holds(config) and not self.needed.holds(config):
            yield f"{self.when.text} needs {self.needed.text}; set that, or drop the first"


@dataclasses.dataclass(frozen=True)
class Excludes:
    when: Condition
    barred: Condition

    def check(self, config: Any) -> Iterator[str]:
        if self.when.holds(config) and self.barred.holds(config):
            yield f"{self.when.text} cannot be combined with {self.barred.text}; drop one of them"


@dataclasses.dataclass(frozen=True)
class Implies:
    when: Condition
    name: str
    value: Callable[[Any], object]
    warn: bool = False

    def check(self, config: Any) -> Iterable[str]:
        if self.when.holds(config) and _setting(config, self.name) != (value := self.value(config)):
            if hasattr(config.features, self.name):
                config.features = dataclasses.replace(config.features, **{self.name: value})
            else:
                setattr(config, self.name, value)
            if self.warn:
                warnings.warn(f"{self.when.text} turns on {flag_of_name(self.name)}", stacklevel=2)
        return ()


Rule = Requires | Excludes | Implies
