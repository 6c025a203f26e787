"""Streams the rows of parquet and arrow files. With `keys`, a row may hold only those columns."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from megatron_npu.errors import DataError
from megatron_npu.training.data.preprocessing.columns import find_columns
from megatron_npu.training.data.preprocessing.formats import import_pyarrow

Row = tuple[int, dict[str, Any]]  # with its number, or that of its first line
_ROWS_AT_A_TIME = 64


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _rows(batches: Iterable[Any], drops_nulls: bool) -> Iterator[Row]:
    pieces = (
        batch.slice(start, _ROWS_AT_A_TIME) for batch in batches for start in range(0, len(batch), _ROWS_AT_A_TIME)
    )
    rows = itertools.chain.from_iterable(piece.to_pylist() for piece in pieces)
    if drops_nulls:  # a row itself keeps all its columns
        return enumerate(({name: _without_nulls(value) for name, value in row.items()} for row in rows), 1)
    return enumerate(rows, 1)


def read_parquet(file: IO[bytes], path: Path, keys: Sequence[str] | None, drops_nulls: bool = False) -> Iterator[Row]:
    try:
        table = import_pyarrow(path, "pyarrow.parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = find_columns(path, table.schema_arrow.names, keys)
        yield from _rows(
            table.iter_batches(batch_size=_ROWS_AT_A_TIME, columns=columns, use_threads=False), drops_nulls
        )
    except UnicodeError:
        raise DataError(f"{path} holds text that is not valid UTF-8; write it again as UTF-8") from None
    except (import_pyarrow(path).ArrowException, OSError, OverflowError) as error:
        raise DataError(f"{path} is not an intact parquet file ({error}); copy it again") from None


def read_arrow(
    file: IO[bytes], path: Path, keys: Sequence[str] | None, head: bytes, drops_nulls: bool = False
) -> Iterator[Row]:
    """Reads Arrow's file format, or the stream format that `datasets` writes, one record batch at a time."""
    ipc, is_stream = import_pyarrow(path, "pyarrow.ipc"), not head.startswith(b"ARROW1")
    try:
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        columns = find_columns(path, reader.schema.names, keys)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _rows((batch.select(columns) for batch in batches), drops_nulls)
    except UnicodeError:
        raise DataError(f"{path} holds text that is not valid UTF-8; write it again as UTF-8") from None
    except (import_pyarrow(path).ArrowException, OSError, OverflowError) as error:
        raise DataError(f"{path} is not an intact arrow file ({error}); copy it again") from None
