"""Python files as they lie on disk: finding them, and reading them without running them."""

import ast
import dataclasses
import io
import os
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

from megatron_npu.errors import DataError

_NOT_THE_PROJECT = {"__pycache__", "node_modules", "site-packages", "dist-packages"}


@dataclasses.dataclass(frozen=True)
class Source:
    text: str  # with its own line endings
    encoding: str
    tree: ast.Module

    @property
    def lines(self) -> list[str]:
        return lines_of(self.text)


def lines_of(text: str) -> list[str]:
    """As Python counts them: `str.splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the file's own escapes
        return ast.parse(io.StringIO(text, newline=None).read())


def read_source(path: Path) -> Source:
    """The error's message gives the cause alone; the caller names the file."""
    try:
        data = path.read_bytes()
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise DataError("it is UTF-16, which Python does not read; save it as UTF-8")
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        text = data.decode(encoding)
        return Source(text, encoding, parse(text))
    except OSError as error:
        raise DataError(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise DataError(f"line {line} is not {error.encoding}; save it as UTF-8, or declare its encoding") from None
    except SyntaxError as error:
        raise DataError(f"it does not parse: {f'line {error.lineno}: ' if error.lineno else ''}{error.msg}") from None
    except (ValueError, LookupError, RecursionError, MemoryError) as error:
        raise error if isinstance(error, DataError) else DataError(f"it does not parse: {error}") from None


def python_files(root: Path) -> Iterator[Path]:
    """Those under `root`, in order, without hidden folders, environments and links to folders."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if _belongs(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(names) if name.lower().endswith((".py", ".pyi")))
        yield from (path for path in paths if path.is_file() and not path.name.startswith("._"))


def _belongs(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_THE_PROJECT or is_environment)
