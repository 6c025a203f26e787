"""Notices that a mapped file has changed. Reading past its new end would give zeros, or kill the process."""

import mmap
import os
from typing import cast

import numpy as np

from megatron_npu.errors import DataError


def changed_under_run(path: str | os.PathLike[str], how: str) -> DataError:
    return DataError(
        f"{path} {how} while it was in use; restore it and start again. To replace a file that a run reads, "
        "write the new one beside it and rename that"
    )


class MappedFile:
    """Checks the size of the file that a np.memmap opened, even if another file has since taken its name."""

    def __init__(self, array: np.memmap, path: str | os.PathLike[str]) -> None:
        self._mapping, self._path = cast(mmap.mmap, array.base), path
        self._size = self._mapping.size()

    def check(self) -> None:
        try:
            size = self._mapping.size()
        except OSError as error:
            raise changed_under_run(self._path, f"became unreadable ({error.strerror})") from None
        if size != self._size:
            how = "shrank" if size < self._size else "grew"
            raise changed_under_run(self._path, f"{how} from {self._size} to {size} bytes")
