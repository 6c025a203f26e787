"""Index arrays that are built once and then mapped from disk."""

import hashlib
import json
import logging
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch.distributed as dist

from megatron_npu.core.datasets.mapped_file import MappedFile
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import DataError

logger = logging.getLogger(__name__)

_FORMAT = 1
T = TypeVar("T")


def build_in_turns(build: Callable[[], T]) -> T:
    """Call `build` on rank 0, then on one rank of each other node, and then on the remaining ranks.

    The earlier calls write the index caches that the later calls read, with or without shared storage.
    """
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    own_turn = 0 if is_first else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
    for turn in range(3):
        with fail_together():
            if turn == own_turn:
                built = build()
    return built


class IndexCache:
    """The arrays `names`, read from `folder` if they are intact there, and else made by `build` and saved.

    `key` must hold all that the arrays depend on. Once they are on disk, this object pickles without them.
    """

    def __init__(
        self,
        folder: str | None,
        label: str,
        key: dict[str, Any],
        names: Sequence[str],
        build: Callable[[], Sequence[np.ndarray]],
    ) -> None:
        self._key, self._names = {"format": _FORMAT, **key}, names
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()[:32]
        self._stem = None if folder is None else os.path.abspath(os.path.join(folder, f"{digest}-{label}"))
        if self._stem is not None and self._load_intact():
            return
        try:
            self._arrays: list[np.ndarray] = list(build())
        except MemoryError as error:
            raise DataError(f"the order of the samples does not fit in memory ({error}); ask for fewer steps") from None
        self._files: list[MappedFile] = []
        if self._stem is None:
            return
        try:
            self._save()
            self._map()  # The ranks of a node then share one copy.
        except OSError as error:
            logger.warning(
                f"cannot write the index cache in {folder} ({error.strerror}), so the index stays in memory and is "
                "built at every start; set --data-cache-path to a writable folder"
            )
            self._stem = None

    @property
    def arrays(self) -> list[np.ndarray]:
        for file in self._files:
            file.check()
        return self._arrays

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._stem is None else vars(self) | {"_arrays": [], "_files": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._stem is not None:
            self._map()

    def _path(self, suffix: str) -> Path:
        return Path(f"{self._stem}-{suffix}")

    def _map(self) -> None:
        paths = [self._path(f"{name}.npy") for name in self._names]
        mapped = [np.load(path, "r", allow_pickle=False) for path in paths]
        self._arrays, self._files = list(map(np.asarray, mapped)), list(map(MappedFile, mapped, paths))

    def _describe(self) -> bytes:
        arrays = [
            [array.dtype.str, array.shape, zlib.crc32(np.ascontiguousarray(array).data)] for array in self._arrays
        ]
        return json.dumps({"key": self._key, "arrays": arrays}, sort_keys=True).encode()

    def _load_intact(self) -> bool:
        try:
            description = self._path("description.json").read_bytes()
        except OSError:
            return False
        try:
            self._map()
            if self._describe() == description:
                return True
        except Exception:  # numpy's header parser raises many kinds of error on damaged bytes.
            pass
        logger.warning(f"the index cache {self._stem}-* is damaged, and is built again")
        return False

    def _save(self) -> None:
        self._path("").parent.mkdir(parents=True, exist_ok=True)
        for name, array in zip(self._names, self._arrays, strict=True):
            with _replacing(self._path(f"{name}.npy")) as file:
                np.save(file, array, allow_pickle=False)
        # Last, since readers take it as the sign that the arrays are complete.
        with _replacing(self._path("description.json")) as file:
            file.write(self._describe())


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Processes that race here write the same bytes, and a reader sees a whole file or none."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
