"""Gives a parser the flags of two tables, ignored and refused, and judges those that a command line uses."""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_npu.options import FlagParser


@dataclasses.dataclass(frozen=True)
class ForeignFlag:
    name: str
    takes_values: bool
    harmless_values: tuple[str, ...]
    text: str  # why it does nothing, or what comes nearest
    is_refused: bool

    def passes(self, values: Sequence[str]) -> bool:
        return not self.is_refused or (len(values) == 1 and _meaning(values[0]) in map(_meaning, self.harmless_values))


def _meaning(value: str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value


def _read(table: dict[str, str], is_refused: bool) -> Iterator[ForeignFlag]:
    for text, row in table.items():
        for name, mark, harmless in (word.partition("=") for word in row.split()):
            yield ForeignFlag(name, bool(mark), tuple(filter(None, harmless.split("|"))), text, is_refused)


class _Note(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, option_string: str | None = None) -> None:
        args.foreign_flags = {**args.foreign_flags, option_string: list(values)}


class ForeignFlags:
    """The tables have the form of those in `ignored.py` and `refused.py`."""

    def __init__(self, ignored: dict[str, str], refused: dict[str, str]) -> None:
        self.flags = {flag.name: flag for flag in (*_read(ignored, False), *_read(refused, True))}

    def add_to(self, parser: FlagParser) -> None:
        """Their values go to `args.foreign_flags`. Call this last, so that a program's own flags take precedence."""
        parser.set_defaults(foreign_flags={})
        for name, flag in self.flags.items():
            if not parser.knows(name):
                nargs: Any = "*" if flag.is_refused else "+" if flag.takes_values else 0
                if flag.is_refused:
                    parser.refused_flags.add(name)
                parser.add_argument(name, action=_Note, nargs=nargs, dest="foreign_flags", help=argparse.SUPPRESS)

    def ignored(self, args: argparse.Namespace) -> list[str]:
        return [name for name, values in args.foreign_flags.items() if self.flags[name].passes(values)]

    def refusals(self, args: argparse.Namespace) -> Iterator[str]:
        for name, values in args.foreign_flags.items():
            if not (flag := self.flags[name]).passes(values):
                typed = " ".join([name, *values]) if flag.harmless_values else name
                yield f"{typed} is not supported; the nearest is {flag.text}"
