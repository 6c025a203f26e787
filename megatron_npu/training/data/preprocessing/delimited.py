"""Streams the rows of CSV and TSV files."""

import collections
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_npu.errors import DataError
from megatron_npu.training.data.preprocessing.columns import find_columns
from megatron_npu.training.data.preprocessing.tables import Row


class _Record(NamedTuple):
    number: int
    fields: list[str]
    lines: list[str]


class _BadRecord(DataError):
    number: int


class _TwoColumns:
    """A placeholder for the value of a column whose name is repeated. That is an error only if it is used."""

    def __repr__(self) -> str:
        return "in two columns of one name"


class _Table:
    """The first row names the columns. The delimiter is its most frequent character of comma, tab and semicolon."""

    def __init__(self, lines: Iterator[str], path: Path, is_tsv: bool, field_limit: int) -> None:
        self.path, self._field_limit = path, field_limit
        self._skipped, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
        if declared := re.fullmatch(r"sep=([^\w\s\"]|\t)\s*", first):  # a line for Excel
            self.delimiter, first, self._skipped = declared[1], next(lines, ""), self._skipped + 1
        elif is_tsv and "\t" in first:
            self.delimiter = "\t"
        else:
            self.delimiter = max("\t,;" if is_tsv else ",\t;", key=first.count)
        self.is_spaced = f"{self.delimiter} " in first
        self._lines = itertools.chain([first], lines)

    def records(self, is_quoted: bool) -> Iterator[_Record]:
        """The header, and then each row that is not blank."""
        taken: list[str] = []

        def take(line: str) -> str:
            taken.append(line)
            return line

        quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        style: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": self.is_spaced, "quoting": quoting}
        reader, width = csv.reader(map(take, self._lines), strict=True, **style), None
        while True:
            number, taken = self._skipped + reader.line_num + 1, []
            previous_limit = csv.field_size_limit(self._field_limit)  # the whole process shares it
            try:
                fields = next(reader, None)
            except csv.Error as error:
                raise self._bad(number, f"not valid CSV ({error}); correct or remove the record") from None
            finally:
                csv.field_size_limit(previous_limit)
            if fields is None:
                return
            if "".join(fields).strip():
                if len(fields) != (width := width or len(fields)):
                    fix = f"put a text that holds {self.delimiter!r} in double quotes"
                    raise self._bad(number, f"the record has {len(fields)} fields and the header {width}; {fix}")
                yield _Record(number, fields, taken)

    def quoted_fields(self, record: _Record) -> Iterator[bool]:
        """For a record that was read with quoting, whether each field stood in quotes."""
        text, start = "".join(record.lines), 0
        for field in record.fields:
            while self.is_spaced and text.startswith(" ", start):
                start += 1
            yield (is_quoted := text.startswith('"', start))
            start += len(field) + 1 + is_quoted * (2 + field.count('"'))

    def _bad(self, number: int, problem: str) -> _BadRecord:
        error = _BadRecord(f"{self.path}, line {number}: {problem}")
        error.number = number
        return error


def _first_bad_line(records: Iterator[_Record]) -> float:
    try:
        collections.deque(records, 0)
    except _BadRecord as error:
        return error.number
    return math.inf


def _uses_quoting(table: Callable[[], _Table]) -> bool:
    """Whether quotes in a tab-separated file are CSV quoting, rather than part of the text.

    Most TSV files have no quoting. Spreadsheets, pandas and R do quote, and each follows a consistent rule.
    """
    quoted, rows, joined_at = table(), -1, 0
    seen: set[str] = set()
    quoted_columns, bare_columns, needless_columns = set[int](), set[int](), set[int]()
    try:
        for record in quoted.records(is_quoted=True):
            rows += 1
            joined_at = joined_at or record.number * (len(record.lines) > 1)
            for column, (field, in_quotes) in enumerate(zip(record.fields, quoted.quoted_fields(record), strict=True)):
                if in_quotes and not rows:
                    seen.add("quoted header")
                elif in_quotes:
                    quoted_columns.add(column)
                    if '"' in field:
                        seen.add("doubled quote")
                    elif "\t" not in field and "\n" not in field:
                        needless_columns.add(column)
                        seen.add("quoted comma" if "," in field else "quoted without need")
                elif field and rows:
                    bare_columns.add(column)
                    seen.update(f"bare {name}" for name, mark in (("quote", '"'), ("comma", ",")) if mark in field)
    except _BadRecord as error:  # the reading that gets further has the better message
        return error.number > _first_bad_line(table().records(is_quoted=False))
    if not quoted_columns or "quoted header" in seen or _first_bad_line(table().records(is_quoted=False)) < math.inf:
        return True
    # Both readings parse. Excel also quotes fields with a comma; other writers quote whole columns, or only if needed.
    is_by_rule = needless_columns.isdisjoint(bare_columns) or seen.isdisjoint(("quoted without need", "bare comma"))
    if "bare quote" in seen or not is_by_rule:
        return False
    if not joined_at or "doubled quote" in seen or (rows > 1 and quoted_columns.isdisjoint(bare_columns)):
        return True
    if len(record.fields) > 1:
        return False  # each of the lines that quotes would join has all the columns
    raise DataError(
        f"{quoted.path}, line {joined_at}: a quote opens here and closes on a later line, which may be one text or "
        "several; name the file .csv if it is one, or .txt, without its header, if they are several"
    )


def read_delimited(
    open_lines: Callable[[], Iterator[str]], path: Path, is_tsv: bool, keys: Sequence[str] | None, field_limit: int
) -> Iterator[Row]:
    """`open_lines` starts the file anew, since one with tabs is first read through to see whether it is quoted."""

    def table() -> _Table:
        return _Table(open_lines(), path, is_tsv, field_limit)

    records = (opened := table()).records(opened.delimiter != "\t" or _uses_quoting(table))
    if (header := next(records, None)) is None:
        return
    find_columns(path, names := [name.strip() for name in header.fields], keys)
    twice = {name: _TwoColumns() for name, count in collections.Counter(names).items() if count > 1}
    for number, fields, _ in records:
        # Files that were joined with `cat` repeat their header.
        if len(names) == 1 or [fields[0].lstrip("\ufeff"), *fields[1:]] != header.fields:
            yield number, dict(zip(names, fields, strict=True)) | twice
