"""Streams the records of a raw corpus file: JSON lines and arrays, plain text or a table, compressed or not."""

import contextlib
import io
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from megatron_npu.errors import DataError, named
from megatron_npu.training.data.preprocessing import tables
from megatron_npu.training.data.preprocessing.columns import find_name, is_misencoded
from megatron_npu.training.data.preprocessing.delimited import read_delimited
from megatron_npu.training.data.preprocessing.formats import ARROW, CSV, DAMAGE, FORMATS, JSON, PARQUET, TEXT, opened

logger = logging.getLogger(__name__)

MAX_RECORD_CHARACTERS = 64 * 2**20
_READ_CHARACTERS = 2**16
_SPACE = re.compile("[\\s\ufeff]*")  # Files joined with `cat` have byte order marks in the middle.

Placed = tuple[str, Any]  # "line 3" or "row 3", and what stands there


class Record(NamedTuple):
    place: str
    """The file and line, for messages."""
    texts: list[list[str]]
    """For each key, the sequences of the document; a string is one sequence."""


def read_records(path: Path, keys: Sequence[str], on_progress: Callable[[int], None]) -> Iterator[Record]:
    """The records of one file. Before each record, `on_progress` is called with the number of bytes read."""
    first_places: dict[type, str] = {}
    for place, value in read_values(path, keys, on_progress):
        record = _make_record(place, value, keys)
        first_places.setdefault(type(value), place)
        if len(first_places) > 1:  # a stray line, whose words must not pass for documents
            raise DataError(
                f"{first_places[str]}: the record is bare text, and others in the file are objects; "
                f'write it as an object, like {{"{keys[0]}": "..."}}, or remove it'
            )
        yield record


def read_values(
    path: Path,
    keys: Sequence[str] | None = None,
    on_progress: Callable[[int], None] | None = None,
    warns: bool = True,
    drops_nulls: bool = False,
) -> Generator[Placed, None, None]:
    """Yields each JSON value, text line or table row with its file and line. A table must have the columns `keys`.

    Parquet and arrow give every object the keys of all the others, as nulls. `drops_nulls` takes those out again.
    """
    place = None
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise DataError(f"{path} is not a regular file; remove it, or name the files to read")
        with contextlib.ExitStack() as stack:
            file, stream, extension = stack.enter_context(opened(path))
            size = os.fstat(file.fileno()).st_size
            try:
                for place, value in _read_values(stream, extension, path, keys, stack, drops_nulls):
                    if on_progress is not None:
                        on_progress(size if file.closed else file.tell())
                    yield f"{path}, {place}", value
            except (DataError, OSError, UnicodeError, *DAMAGE):
                _check_size(path, size)
                raise
            _check_size(path, size)
    except UnicodeError as error:
        raise DataError(
            f"{path} begins as UTF-16 or UTF-32 text, but is invalid after {place or 'the start'} ({error}); "
            "copy the file again, or save it as UTF-8"
        ) from None
    except (OSError, *DAMAGE) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"cannot read {path}: {error.strerror}; check the file and its permissions") from None
        raise DataError(
            f"{path} is truncated or damaged after {place or 'the start'} ({error}); copy the file again"
        ) from None
    if place is None and warns:
        logger.warning(f"{path} holds no records")


def _check_size(path: Path, size: int) -> None:
    if (now := path.stat().st_size) < size:
        raise DataError(f"{path} shrank from {size} to {now} bytes while it was read; restore it, and start again")


def _read_values(
    stream: Any, extension: str, path: Path, keys: Sequence[str] | None, stack: contextlib.ExitStack, drops_nulls: bool
) -> Iterator[Placed]:
    with opened(path) as (_, peeked, _):  # not every decompressor can seek
        head = peeked.read(4096)
    if re.fullmatch(rb"version https://git-lfs\S+\s+oid sha256:\w+\s+size \d+\s*", head):
        raise DataError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull` in its folder")
    if extension in (".tar", ".tgz"):
        raise DataError(f"{path} is an archive; unpack it, and give the folder")
    if extension in PARQUET or (head.startswith(b"PAR1") and extension not in TEXT):
        return _placed_rows(tables.read_parquet(stream, path, keys, drops_nulls), path, "row")
    if extension in ARROW:
        return _placed_rows(tables.read_arrow(stream, path, keys, head, drops_nulls), path, "row")
    encoding = json.detect_encoding(head)  # it ends in -le or -be only if there is no byte order mark
    start = head.decode(encoding, errors="ignore").lstrip()
    # Prose may start with a bracket too, but not with a bracket and a key.
    is_json = extension in JSON or re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start)
    if not (is_json or extension in (*TEXT, *CSV, ".md", "")):
        raise DataError(f"{path} is in no format that can be read; convert it to {FORMATS}")
    if "\0" in start or encoding.endswith(("-le", "-be")):
        raise DataError(
            f"{path} holds NUL bytes, as binary files do, and UTF-16 or UTF-32 without a byte order mark; "
            f"remove them, or convert it to {FORMATS}"
        )

    def text_of(stream: Any) -> IO[str]:
        # Bad bytes become lone surrogates, so that they are found later, in a record whose line is known.
        return stack.enter_context(io.TextIOWrapper(stream, encoding, errors="surrogateescape"))

    if is_json:
        return iter(_JsonScanner(text_of(stream), path))
    if extension not in CSV:
        return _read_lines(text_of(stream), path)
    streams = itertools.chain([stream], (stack.enter_context(opened(path))[1] for _ in itertools.count()))

    def open_lines() -> Iterator[str]:
        return _bounded_lines(text_of(next(streams)), path)

    return _placed_rows(
        read_delimited(open_lines, path, extension == ".tsv", keys, MAX_RECORD_CHARACTERS), path, "line"
    )


def _too_long(path: Path, number: int, unit: str = "line") -> DataError:
    return DataError(f"{path}, {unit} {number}: the record has over {MAX_RECORD_CHARACTERS} characters; split it up")


def _bounded_lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) - line.endswith("\n") > MAX_RECORD_CHARACTERS:
            raise _too_long(path, number)
        yield line


def _read_lines(text: IO[str], path: Path) -> Iterator[Placed]:
    for number, line in enumerate(_bounded_lines(text, path), 1):
        if (line := line.removeprefix("\ufeff")).strip():
            yield f"line {number}", line.removesuffix("\n")


def _placed_rows(rows: Iterator[tables.Row], path: Path, unit: str) -> Iterator[Placed]:
    for number, row in rows:
        if sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_RECORD_CHARACTERS:
            raise _too_long(path, number, unit)
        yield f"{unit} {number}", row


class _JsonScanner:
    """JSON values one after another, however they are spread over lines. An outermost array gives its items."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self._text, self._path = text, path
        self._buffer, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[Placed]:
        while symbol := self._next_symbol():
            if symbol == "[":
                yield from self._items()
            else:
                yield self._value()

    def _items(self) -> Iterator[Placed]:
        self._position += 1
        while (symbol := self._next_symbol()) != "]":
            if not symbol:
                self._refuse("the file ends inside an array", "copy it again, or close the array")
            yield self._value()
            if (symbol := self._next_symbol()) == ",":
                self._position += 1
            elif symbol not in ("]", ""):
                self._refuse(f"{symbol!r} follows an item of the array", "put a comma between the items")
        self._position += 1

    def _value(self) -> Placed:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                # Where the buffer cuts a valid record, the fault is an open string or lies in its last token.
                if error.msg.startswith("Unterminated string") or len(self._buffer) - error.pos < 16:
                    if len(self._buffer) - self._position > MAX_RECORD_CHARACTERS:
                        raise _too_long(self._path, self._line) from None
                    if self._read_more():
                        continue
                if is_misencoded(self._buffer[self._position : error.pos + 2]):
                    self._refuse("the record is not valid UTF-8", "save the file as UTF-8")
                self._refuse(f"not valid JSON ({error.msg.removesuffix(' at')})")
            except (RecursionError, ValueError) as error:
                self._refuse(f"not readable as JSON ({error})")
        if end - self._position > MAX_RECORD_CHARACTERS:
            raise _too_long(self._path, self._line)
        place = f"line {self._line}"
        self._move_to(end)
        return place, value

    def _next_symbol(self) -> str:
        """Skip white space, and give the next character; at the end of the file, an empty string."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._move_to(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._text.read(max(_READ_CHARACTERS, len(rest)))  # Doubling keeps a long record linear in time.
        self._buffer, self._position = rest + more, 0
        return bool(more)

    def _refuse(self, problem: str, fix: str = "correct or remove the record") -> NoReturn:
        raise DataError(f"{self._path}, line {self._line}: {problem}; {fix}") from None


def _other_spelling(place: str, value: dict[str, Any], key: str) -> str:
    try:
        if name := find_name(value, [key]):
            return name
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
    if is_misencoded("".join(value)):
        raise DataError(f"{place}: the record has no key {key!r}, and is not valid UTF-8; save the file as UTF-8")
    raise DataError(
        f"{place}: the record has no key {key!r}, only {list(value)!r:.200}; correct it, or set {named('--json-keys')}"
    )


def _make_record(place: str, value: Any, keys: Sequence[str]) -> Record:
    if isinstance(value, str):
        if len(keys) > 1:
            raise DataError(f"{place}: the record is plain text, with no keys; give {named('--json-keys')} one name")
        value = {keys[0]: value}
    if not isinstance(value, dict):
        raise DataError(f'{place}: the record is {value!r:.40}; write it as an object, like {{"{keys[0]}": "..."}}')
    texts = []
    for key in keys:
        key = key if key in value else _other_spelling(place, value, key)
        sequences = value[key] if isinstance(value[key], list) else [value[key]]
        if not all(isinstance(sequence, str) for sequence in sequences):
            raise DataError(f"{place}: {key!r} is {value[key]!r:.40}, not text; correct or remove the record")
        try:
            "".join(sequences).encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"{place}: the text is not valid UTF-8 at character {error.start + 1}; "
                "save the file as UTF-8, or remove the record"
            ) from None
        texts.append(sequences)
    return Record(place, texts)
