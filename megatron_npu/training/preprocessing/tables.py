"""Streams the rows of parquet, arrow and CSV files. With `keys`, a row may hold only those columns."""

import csv
import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from megatron_npu.errors import ConfigError, DataError

Row = tuple[int, dict[str, Any]]  # with its number, or that of its first line
_ROWS_AT_A_TIME = 64


def _pyarrow(path: Path, module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"reading {path} needs pyarrow; run: pip install 'megatron-npu[hf]'") from None


def _columns(path: Path, names: list[str], keys: Sequence[str] | None) -> list[str]:
    if missing := [key for key in keys or () if key not in names]:
        raise DataError(
            f"{path} has no column {missing[0]!r}; set --json-keys to some of {names!r:.200}, or, in a CSV file, "
            "make the first line name the columns"
        )
    if twice := [key for key in keys or () if names.count(key) > 1]:
        raise DataError(f"{path} has two columns named {twice[0]!r}; rename one")
    return list(keys or names)


def _rows(batches: Iterable[Any]) -> Iterator[Row]:
    pieces = (
        batch.slice(start, _ROWS_AT_A_TIME) for batch in batches for start in range(0, len(batch), _ROWS_AT_A_TIME)
    )
    return enumerate(itertools.chain.from_iterable(piece.to_pylist() for piece in pieces), 1)


def read_parquet(file: IO[bytes], path: Path, keys: Sequence[str] | None) -> Iterator[Row]:
    try:
        table = _pyarrow(path, "pyarrow.parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = _columns(path, table.schema_arrow.names, keys)
        yield from _rows(table.iter_batches(batch_size=_ROWS_AT_A_TIME, columns=columns, use_threads=False))
    except (_pyarrow(path).ArrowException, OSError) as error:
        raise DataError(f"{path} is not an intact parquet file ({error}); copy it again") from None


def read_arrow(file: IO[bytes], path: Path, keys: Sequence[str] | None) -> Iterator[Row]:
    """Either of Arrow's two forms; `datasets` writes the stream. One of the file's batches is in memory at a time."""
    ipc, is_stream = _pyarrow(path, "pyarrow.ipc"), file.read(6) != b"ARROW1"
    file.seek(0)
    try:
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        columns = _columns(path, reader.schema.names, keys)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _rows(batch.select(columns) for batch in batches)
    except (_pyarrow(path).ArrowException, OSError) as error:
        raise DataError(f"{path} is not an intact arrow file ({error}); copy it again") from None


def read_csv(lines: Iterator[str], path: Path, keys: Sequence[str] | None, field_limit: int) -> Iterator[Row]:
    """The first row names the columns. The commonest of comma, tab and semicolon in it parts them."""
    blank, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
    delimiter = max("\t,;" if ".tsv" in path.name.lower() else ",\t;", key=first.count)
    is_spaced = f"{delimiter} " in first
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    while True:
        number = blank + reader.line_num + 1
        previous_limit = csv.field_size_limit(field_limit)  # the whole process shares it
        try:
            fields = next(reader, None)
        except csv.Error as error:
            raise DataError(f"{path}, line {number}: not valid CSV ({error}); correct or remove the record") from None
        finally:
            csv.field_size_limit(previous_limit)
        if fields is None:
            return
        if not "".join(fields).strip():
            continue
        if not names:
            _columns(path, names := [name.strip() for name in fields], keys)
        elif len(fields) != len(names):
            raise DataError(
                f"{path}, line {number}: the record has {len(fields)} fields and the header {len(names)}; "
                f"put a text that holds {delimiter!r} in double quotes"
            )
        else:
            yield number, dict(zip(names, fields, strict=True))
