"""Turns any failure to load a tokenizer's file into a message that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_npu.errors import DataError


@contextmanager
def parsing(path: str, expected: str) -> Iterator[bytes]:
    """Yields the file's bytes. `expected` says what it should be."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}; give the path of {expected}") from None
    try:
        yield content
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise DataError(f"{path} is not {expected} ({error}); check the file and --tokenizer-type") from None
