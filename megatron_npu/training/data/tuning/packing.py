"""Fills rows with the longest records that fit, in memory that does not grow with their number."""

import bisect
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from megatron_npu.training.data.chats.chat import Example

_LINK = struct.Struct("<q")


class Packer:
    """Spools the records to `file`, in one stack per length. Each record starts with the offset of the previous."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._tops: dict[int, int] = {}

    def add(self, example: Example) -> None:
        length = len(example.ids)
        below, self._tops[length] = self._tops.get(length, -1), self._file.tell()
        self._file.write(_LINK.pack(below) + example.ids.astype(np.int32).tobytes() + example.is_target.tobytes())

    def _pop(self, length: int) -> Example:
        self._file.seek(self._tops[length])
        data = self._file.read(_LINK.size + 5 * length)
        (self._tops[length],) = _LINK.unpack_from(data)
        ids = np.frombuffer(data, np.int32, length, _LINK.size)
        return Example(ids, np.frombuffer(data, bool, length, _LINK.size + 4 * length))

    def rows(self, capacity: int) -> Iterator[list[Example]]:
        """Yields the packed rows. Among records of equal length, the last one added comes first."""
        lengths = sorted(self._tops)
        if lengths and lengths[-1] > capacity:
            raise ValueError(f"a record of {lengths[-1]} tokens cannot fit a row of {capacity}")
        while lengths:
            row, room = [], capacity
            while fitting := bisect.bisect_right(lengths, room):
                row.append(self._pop(length := lengths[fitting - 1]))
                room -= length
                if self._tops[length] < 0:
                    del lengths[fitting - 1]
            yield row
