"""Choosing modules by name: `*` is any run of characters, `?` one, `{*}` a number and `{a-b}` one from a to b."""

import difflib
import functools
import re
from collections.abc import Iterable

from torch.nn import Module

from megatron_npu.core.fsdp2.config import PlanError

_PARTS = re.compile(r"\{[^{}]*\}|\*+|.", re.DOTALL)


@functools.cache
def _parse(pattern: str) -> tuple[str | range | None, ...]:
    """Characters and wildcards, a range for each `{a-b}`, and None for each `{*}`."""
    parts: list[str | range | None] = []
    for part in _PARTS.findall(pattern):
        if len(part) == 1 or part[0] == "*":
            parts.append(part[0])
        elif part == "{*}":
            parts.append(None)
        elif (ends := re.fullmatch(r"\{([0-9]+)-([0-9]+)\}", part)) and int(ends[1]) <= int(ends[2]):
            parts.append(range(int(ends[1]), int(ends[2]) + 1))
        else:
            raise PlanError(f"the pattern {pattern!r} has {part}; use {{*}} for any number, or {{a-b}} with a <= b")
    return tuple(parts)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern covers the whole name."""
    reached = {0}  # where in the name the parts so far can end
    for part in _parse(pattern):
        if part == "*":
            reached = set(range(min(reached), len(name) + 1))
        elif isinstance(part, str):
            reached = {at + 1 for at in reached if at < len(name) and part in ("?", name[at])}
        else:
            reached = {end for at in reached for end in _number_ends(name, at, part)}
        if not reached:
            return False
    return len(name) in reached


def _number_ends(name: str, start: int, allowed: range | None) -> Iterable[int]:
    for end in range(start + 1, len(name) + 1):
        if name[end - 1] not in "0123456789":
            return
        if allowed is None or int(name[start:end]) in allowed:
            yield end


def matching_modules(model: Module, patterns: Iterable[str], setting: str) -> dict[str, Module]:
    """The modules that any pattern names, in the model's order. Every pattern must name one."""
    modules, found, problems = dict(model.named_modules()), set(), []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise PlanError(f"{setting} holds {pattern!r}; give patterns of module names, such as 'model.layers.{{*}}'")
        if hits := [name for name in modules if matches(pattern, name)]:
            found.update(hits)
        else:
            near = ", ".join(_near_names(pattern, modules))
            problems.append(f"{setting}: the pattern {pattern!r} matches no module. The nearest names are {near}")
    if problems:
        raise PlanError(*problems)
    return {name: module for name, module in modules.items() if name in found}


def _near_names(pattern: str, names: Iterable[str]) -> list[str]:
    def likeness(name: str) -> float:
        pairs = (pattern, name), (pattern.rpartition(".")[2], name.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    general = dict.fromkeys(re.sub(r"(?<![^.])[0-9]+(?![^.])", "{*}", name) for name in names if name)
    return sorted(general, key=likeness, reverse=True)[:4]


def is_within(name: str, outer: str) -> bool:
    """Whether `name` is the module `outer`, or something inside it."""
    return not outer or f"{name}.".startswith(f"{outer}.")
