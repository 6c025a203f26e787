"""Megatron's `.bin` (tokens) and `.idx` (where each sequence lies) files. docs/data.md gives the format."""

import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from megatron_npu.core.datasets.mapped_file import MappedFile, changed_under_run
from megatron_npu.errors import ConfigError, DataError

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document bounds
_CHUNK = 1 << 18  # Sequences handled at once: an index may be larger than memory.
_REMAKE = "copy both files again, or remake them with `megatron-npu preprocess`"


class DType(Enum):
    """The type codes of the `.idx` header."""

    uint8 = 1
    int8 = 2
    int16 = 3
    int32 = 4
    int64 = 5
    float64 = 6
    float32 = 7
    uint16 = 8

    @classmethod
    def code_from_dtype(cls, value: DTypeLike) -> int:
        name = np.dtype(value).name
        if name not in cls.__members__:
            raise ConfigError(f"an indexed dataset cannot store {name}; use one of {', '.join(cls.__members__)}")
        return cls[name].value

    @classmethod
    def dtype_from_code(cls, value: int) -> type[np.number]:
        return np.dtype(cls(value).name).type

    @staticmethod
    def size(key: int | type[np.number]) -> int:
        return np.dtype(DType.dtype_from_code(key) if isinstance(key, int) else key).itemsize

    @staticmethod
    def optimal_dtype(cardinality: int | None) -> type[np.number]:
        return np.uint16 if cardinality is not None and cardinality < 65500 else np.int32


def get_idx_path(path_prefix: str) -> str:
    return f"{path_prefix}.idx"


def get_bin_path(path_prefix: str) -> str:
    return f"{path_prefix}.bin"


def _map_bytes(path: str) -> tuple[np.ndarray, Callable[[], None]]:
    """The bytes, and a check to call before reading them."""
    try:
        if not os.path.getsize(path):  # an empty file cannot be mapped
            return np.empty(0, np.uint8), lambda: None
        mapped = np.memmap(path, np.uint8, "r")
        return np.asarray(mapped), MappedFile(mapped, path).check  # a plain array slices several times faster
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}; check the file and its permissions") from None


def _explain_absence(prefix: str) -> str:
    stem, extension = os.path.splitext(prefix)
    if extension in (".bin", ".idx"):
        return f"the data path {prefix} ends in {extension}; give it without the extension: {stem}"
    missing = [path for path in (get_bin_path(prefix), get_idx_path(prefix)) if not os.path.isfile(path)]
    if len(missing) == 1:
        return f"{missing[0]} is missing, though the other file of the pair exists; {_REMAKE}"
    problem = f"{missing[0]} and {missing[1]} do not exist"
    if IndexedDataset.exists(completed := f"{prefix}_text_document"):
        return f"{problem}; use the data path {completed}"
    return f"{problem}; give the name, less the extension, of the files that `megatron-npu preprocess` wrote"


class _Index:
    """A mapped `.idx` file that has been checked against itself."""

    def __init__(self, path: str) -> None:
        self.path = path
        raw, self.check_size = _map_bytes(path)
        if not _MAGIC.startswith(raw[: len(_MAGIC)].tobytes()):
            self._refuse("is not a Megatron index file")
        if len(raw) < _HEADER.size:
            self._refuse(f"is truncated: it has {len(raw)} bytes, too few for its header")
        _, version, code, sequences, bounds = _HEADER.unpack(raw[: _HEADER.size].tobytes())
        if version != _VERSION or code not in [member.value for member in DType]:
            self._refuse(f"is damaged or of an unknown format: version {version}, token type {code}")
        size = _HEADER.size + 12 * sequences + 8 * bounds
        if len(raw) not in (size, size + sequences):
            fault = "truncated" if len(raw) < size else "damaged"
            self._refuse(f"is {fault}: it has {len(raw)} bytes, and its header needs {size}")
        self.dtype = DType.dtype_from_code(code)
        self.dtype_size = DType.size(code)
        self.sequence_lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
        self.sequence_pointers = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
        self.document_indices = np.frombuffer(raw, "<i8", bounds, _HEADER.size + 12 * sequences)
        self.sequence_modes = raw[size:].view(np.int8) if len(raw) == size + sequences else None
        self.bin_size = self._check_sequences()
        self._check_documents()

    def _check_sequences(self) -> int:
        position = 0
        for start in range(0, len(self.sequence_lengths), _CHUNK):
            sizes = self.sequence_lengths[start : start + _CHUNK].astype(np.int64) * self.dtype_size
            ends = position + sizes.cumsum()
            if sizes.min() < 0 or not np.array_equal(ends - sizes, self.sequence_pointers[start : start + _CHUNK]):
                self._refuse("is damaged: its sequence lengths and offsets disagree")
            position = int(ends[-1])
        return position

    def _check_documents(self) -> None:
        if self.document_indices[:1].any():
            self._refuse("is damaged: its document bounds do not start at 0")
        for start in range(0, len(self.document_indices), _CHUNK):
            bounds = self.document_indices[start : start + _CHUNK + 1]
            if bounds[0] < 0 or bounds[-1] > len(self.sequence_lengths) or (bounds[1:] < bounds[:-1]).any():
                self._refuse("is damaged: its document bounds are out of order")

    def _refuse(self, problem: str) -> NoReturn:
        raise DataError(f"{self.path} {problem}; {_REMAKE}")


class IndexedDataset(torch.utils.data.Dataset[Any]):
    """The sequences of a `.bin` and `.idx` pair. It pickles as its path."""

    def __init__(self, path_prefix: str, multimodal: bool = False, mmap: bool = True, s3_config: None = None) -> None:
        self.path_prefix, self.multimodal, self.mmap = os.fspath(path_prefix), multimodal, mmap
        if s3_config is not None or self.path_prefix.startswith("s3://"):
            raise ConfigError(f"{path_prefix}: object storage is not supported; copy the files to a mounted folder")
        if not self.exists(self.path_prefix):
            raise DataError(_explain_absence(self.path_prefix))
        self.index = _Index(get_idx_path(self.path_prefix))
        if multimodal and self.index.sequence_modes is None:
            raise DataError(f"{self.index.path} stores no sequence modes; open it with multimodal=False")
        self._bin_path = get_bin_path(self.path_prefix)
        if (size := os.path.getsize(self._bin_path)) != self.index.bin_size:
            fault = "is truncated" if size < self.index.bin_size else "belongs to another index"
            raise DataError(
                f"{self._bin_path} {fault}: it has {size} bytes, and {self.index.path} describes "
                f"{self.index.bin_size}; {_REMAKE}"
            )
        if mmap:
            raw, self._check_size = _map_bytes(self._bin_path)
            self._tokens = raw.view(self.index.dtype)

    def __getstate__(self) -> tuple[str, bool, bool]:
        return self.path_prefix, self.multimodal, self.mmap

    def __setstate__(self, state: tuple[str, bool, bool]) -> None:
        IndexedDataset.__init__(self, *state)

    def __len__(self) -> int:
        return len(self.index.sequence_lengths)

    def __getitem__(self, idx: int | np.integer | slice) -> Any:
        """A sequence, or a list of them for a slice; paired with the modes if the dataset is multimodal."""
        if isinstance(idx, slice):
            return self._with_modes([self._read(number) for number in range(len(self))[idx]], idx)
        return self.get(idx)

    def get(self, idx: int | np.integer, offset: int = 0, length: int | None = None) -> Any:
        """`length` tokens of a sequence from `offset` on, or all the rest."""
        return self._with_modes(self._read(idx, int(offset), length), idx)

    def _with_modes(self, tokens: Any, idx: int | np.integer | slice) -> Any:
        return tokens if (modes := self.sequence_modes) is None else (tokens, modes[idx])

    def _read(self, idx: int | np.integer, offset: int = 0, length: int | None = None) -> np.ndarray:
        rest = int(self.sequence_lengths[idx]) - offset
        length = rest if length is None else int(length)
        if offset < 0 or not 0 <= length <= rest:
            raise IndexError(f"sequence {idx} has {rest + offset} tokens, so not {length} from offset {offset}")
        first = int(self.index.sequence_pointers[idx]) // self.index.dtype_size + offset
        if not self.mmap:
            return self._read_unmapped(first, length)
        self._check_size()
        return self._tokens[first : first + length]

    def _read_unmapped(self, first: int, length: int) -> np.ndarray:
        try:
            with open(self._bin_path, "rb") as file:
                file.seek(first * self.index.dtype_size)
                tokens, size = np.fromfile(file, self.index.dtype, length), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise changed_under_run(self._bin_path, f"became unreadable ({error.strerror})") from None
        if size != self.index.bin_size:
            raise changed_under_run(self._bin_path, f"went from {self.index.bin_size} to {size} bytes")
        return tokens

    @property
    def sequence_lengths(self) -> np.ndarray:
        self.index.check_size()
        return self.index.sequence_lengths

    @property
    def document_indices(self) -> np.ndarray:
        self.index.check_size()
        return self.index.document_indices

    @property
    def sequence_modes(self) -> np.ndarray | None:
        return self.index.sequence_modes if self.multimodal else None

    @staticmethod
    def exists(path_prefix: str) -> bool:
        return os.path.isfile(get_idx_path(path_prefix)) and os.path.isfile(get_bin_path(path_prefix))


class IndexedDatasetBuilder:
    """Writes a `.bin` and `.idx` pair in constant memory."""

    def __init__(self, bin_path: str, dtype: type[np.number] = np.int32, multimodal: bool = False) -> None:
        self.dtype = DType.dtype_from_code(DType.code_from_dtype(dtype))
        self.multimodal = multimodal
        self.data_file = open(bin_path, "wb")  # noqa: SIM115
        # The index arrays are spooled beside the data, because /tmp is often small or held in memory.
        folder = os.path.dirname(os.path.abspath(bin_path))
        self._lengths, self._bounds, self._modes = (tempfile.TemporaryFile(dir=folder) for _ in range(3))  # noqa: SIM115
        self._sequence_count = self._last_bound = 0
        self.end_document()  # The bounds start with 0.

    def add_item(self, tensor: ArrayLike, mode: int = 0) -> None:
        """Add a sequence to the current document."""
        tokens = np.asarray(tensor)
        self._add_sequences(tokens, [tokens.size], [mode])

    def add_document(self, tensor: ArrayLike, lengths: Sequence[int], modes: Sequence[int] | None = None) -> None:
        """Add a whole document, whose sequences have these lengths."""
        self._add_sequences(np.asarray(tensor), lengths, [0] * len(lengths) if modes is None else modes)
        self.end_document()

    def end_document(self) -> None:
        self._bounds.write(struct.pack("<q", self._sequence_count))
        self._last_bound = self._sequence_count

    def add_index(self, path_prefix: str) -> None:
        """Append all the documents of another pair."""
        index = IndexedDataset(path_prefix, self.multimodal, mmap=False).index
        if index.dtype != self.dtype:
            raise DataError(
                f"{index.path} stores {index.dtype.__name__} and cannot join data of {self.dtype.__name__}; "
                "preprocess both with the same tokenizer"
            )
        self._end_open_document()
        with open(get_bin_path(path_prefix), "rb") as tokens:
            shutil.copyfileobj(tokens, self.data_file)
        self._lengths.write(index.sequence_lengths.data)
        if self.multimodal and index.sequence_modes is not None:
            self._modes.write(index.sequence_modes.data)
        for start in range(1, len(index.document_indices), _CHUNK):
            bounds = index.document_indices[start : start + _CHUNK] + self._sequence_count
            self._bounds.write(bounds.data)
            self._last_bound = int(bounds[-1])
        self._sequence_count += len(index.sequence_lengths)

    def finalize(self, idx_path: str) -> None:
        """Write the index, and return once both files are on disk."""
        self._end_open_document()
        code, bound_count = DType.code_from_dtype(self.dtype), self._bounds.tell() // 8
        with open(idx_path, "wb") as idx_file:
            idx_file.write(_HEADER.pack(_MAGIC, _VERSION, code, self._sequence_count, bound_count))
            for column in (self._lengths, self._bounds, self._modes):
                column.seek(0)
            shutil.copyfileobj(self._lengths, idx_file)
            self._lengths.seek(0)
            position = 0
            while chunk := self._lengths.read(4 * _CHUNK):
                sizes = np.frombuffer(chunk, "<i4").astype("<i8") * DType.size(code)
                idx_file.write((position + sizes.cumsum() - sizes).data)
                position += int(sizes.sum())
            shutil.copyfileobj(self._bounds, idx_file)
            shutil.copyfileobj(self._modes, idx_file)
            for file in (self.data_file, idx_file):
                file.flush()
                os.fsync(file.fileno())
        self.close()

    def close(self) -> None:
        """Release the files. Without `finalize`, no index is written."""
        for file in (self._lengths, self._bounds, self._modes, self.data_file):
            file.close()

    def _end_open_document(self) -> None:
        if self._last_bound != self._sequence_count:
            self.end_document()

    def _add_sequences(self, tokens: np.ndarray, lengths: Sequence[int], modes: Sequence[int]) -> None:
        if sum(map(int, lengths)) != tokens.size or min(lengths, default=0) < 0 or len(modes) != len(lengths):
            raise DataError(
                f"the lengths {list(lengths)} do not describe {tokens.size} tokens in {len(modes)} sequences; "
                "count every token, the end-of-document one too"
            )
        stored = tokens.astype(self.dtype, copy=False)
        if stored.dtype.kind != "f" and stored is not tokens and (changed := stored != tokens).any():
            raise DataError(
                f"{self.data_file.name} stores {self.dtype.__name__}, which cannot hold the id {tokens[changed][0]}; "
                "give the builder a wider dtype, such as numpy.int32"
            )
        self.data_file.write(stored.tobytes())
        self._lengths.write(struct.pack(f"<{len(lengths)}i", *lengths))
        if self.multimodal:
            self._modes.write(struct.pack(f"{len(modes)}b", *modes))
        self._sequence_count += len(lengths)
