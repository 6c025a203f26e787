"""Paths as people type them, and file names made from their text."""

import os
import re

_VARIABLE = re.compile(r"\$(\w+|\{\w+\})", re.ASCII)


def _exists(path: str) -> bool:
    return os.path.lexists(path) or os.path.lexists(f"{path}.idx")


def without_carriage_return(word: str) -> str:
    """A script saved on Windows ends each line's last word with one. A file that is really named so keeps it."""
    value = word.partition("=")[2] if word.startswith("--") else word
    return word if not word.endswith("\r") or _exists(value) else word.rstrip("\r")


def shell_path(text: str, has_variables: bool = False) -> str:
    """What a shell would have made of a path that it never saw: one in quotes, after `=`, or in a file.

    A path that exists as it is typed is never changed. Raises ValueError with the fault and its fix.
    """
    if _exists(text):
        return text
    path = os.path.expanduser(text.replace("\r", ""))
    if has_variables:
        if unset := [word for word in _VARIABLE.findall(path) if not os.environ.get(word.strip("{}"))]:
            raise ValueError(f"{text!r} holds ${unset[0]}, which is not set; export it, or write the path out")
        path = os.path.expandvars(path).replace("\r", "")
    if re.match(r"[a-z][a-z0-9+]+://", path, re.IGNORECASE):
        raise ValueError(f"{text!r} is a URL, and only files are read and written; use a mounted folder")
    if "\0" in path:
        raise ValueError(f"{text!r} holds a NUL character, which no path can contain; remove it")
    return path


def as_file_name(text: str) -> str:
    """Escape text that becomes part of a file's name, so that it cannot lead into another folder."""
    return text.replace("/", "%2F").replace("\0", "%00")
