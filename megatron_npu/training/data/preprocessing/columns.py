"""Finds a column or a key by its name, in any letter case."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from megatron_npu.errors import DataError, named


def find_name(names: Collection[str], keys: Iterable[str]) -> str | None:
    """The name that matches the earliest possible of `keys`. Exact matches are tried before other letter cases."""
    for key in (keys := list(keys)):
        if key in names:
            return key
    for key in keys:
        alike = list(dict.fromkeys(name for name in names if name.casefold() == key.casefold()))
        if len(alike) > 1:
            raise DataError(f"{alike[0]!r} and {alike[1]!r} could both be {key!r}; name one of them exactly")
        if alike:
            return alike[0]
    return None


def is_misencoded(text: str) -> bool:
    """Whether the text has lone surrogates, which is how the readers decode invalid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def find_columns(path: Path, names: Sequence[str], keys: Sequence[str] | None) -> list[str]:
    """The columns of a table that `keys` stand for; without keys, all."""
    found = []
    for key in keys or ():
        try:
            name = find_name(names, [key])
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        if name is None and is_misencoded("".join(names)):
            raise DataError(f"{path} has no column {key!r}, and its header is not valid UTF-8; save the file as UTF-8")
        if name is None:
            raise DataError(
                f"{path} has no column {key!r}; set {named('--json-keys')} to some of {names!r:.200}, or, in a CSV "
                "file, make the first line name the columns"
            )
        if names.count(name) > 1:
            raise DataError(f"{path} has two columns named {name!r}; rename one")
        found.append(name)
    return list(dict.fromkeys(found or names))
