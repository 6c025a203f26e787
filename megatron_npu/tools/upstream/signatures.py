"""Signatures as data, and whether calls written for one work with another."""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterator


@dataclasses.dataclass(frozen=True)
class Signature:
    """Defaults are expressions as text; a required argument has None."""

    defaults: dict[str, str | None]
    positional: tuple[str, ...] = ()
    positional_only: int = 0
    any_positional: bool = False
    any_keyword: bool = False

    @classmethod
    def of(cls, arguments: ast.arguments, text: Callable[[ast.expr], str] = ast.unparse, skip: int = 0) -> "Signature":
        ordered = [*arguments.posonlyargs, *arguments.args]
        values = [*[None] * (len(ordered) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
        pairs = list(zip([*ordered, *arguments.kwonlyargs], values, strict=True))[skip if ordered else 0 :]
        return cls(
            {argument.arg: None if value is None else text(value) for argument, value in pairs},
            tuple(argument.arg for argument in ordered[skip:]),
            max(len(arguments.posonlyargs) - skip, 0),
            arguments.vararg is not None,
            arguments.kwarg is not None,
        )

    def __str__(self) -> str:
        parts = [name if default is None else f"{name}={default}" for name, default in self.defaults.items()]
        if self.any_positional or len(parts) > len(self.positional):
            parts.insert(len(self.positional), "*args" if self.any_positional else "*")
        if self.positional_only:
            parts.insert(self.positional_only, "/")
        return f"({', '.join([*parts, *['**kwargs'] * self.any_keyword])})"

    def accepts(self, keyword: str) -> bool:
        return self.any_keyword or keyword in list(self.defaults)[self.positional_only :]


def breaks(old: Signature, new: Signature) -> Iterator[tuple[str, str]]:
    """What would make a call written for `old` fail, or mean something else, with `new`: (kind, sentence)."""
    unnamed = dict(zip(old.positional[: old.positional_only], new.positional, strict=False))
    if lacking := [name for name in old.defaults if name not in unnamed and not new.accepts(name)]:
        yield "signature", f"lacks {', '.join(lacking)}"
    for index, name in enumerate(old.positional):
        now = new.positional[index] if index < len(new.positional) else None
        if now != unnamed.get(name, name) and (now is not None or not new.any_positional):
            if name not in lacking or now is not None:
                yield "signature", f"argument {index + 1} is {now or 'taken only by keyword'}, not {name}"
            break  # those after it have moved too
    known = {unnamed.get(name, name): default for name, default in old.defaults.items()}
    for name, default in new.defaults.items():
        if default is None and known.get(name, "") is not None:
            yield "signature", f"requires {name}"
        elif (before := known.get(name)) is not None and default is not None and not _same_value(before, default):
            yield "default", f"{name} defaults to {default}, not {before}"
    if (old.any_positional and not new.any_positional) or (old.any_keyword and not new.any_keyword):
        yield "signature", "takes no arguments beyond those that it names"


def _same_value(first: str, second: str) -> bool:
    """1 and 1.0 are the same, within an expression too."""
    return re.sub(r"(?<=\d)\.0\b", "", first) == re.sub(r"(?<=\d)\.0\b", "", second)
