"""The files of torch.distributed.checkpoint: payloads of `torch.save` entries, and the `.metadata` that indexes them.

torch's reader and writer are not used: they run code from pickles, verify no checksum, and plan in quadratic time.
"""

import io
import os
import pickle
import pickletools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_npu.core.dist_checkpointing import pickles
from megatron_npu.core.dist_checkpointing.boxes import Extent, Index
from megatron_npu.core.dist_checkpointing.directory import INDEX, Directory, damaged, payload_name
from megatron_npu.errors import CheckpointError

EntryId = tuple[str, Index | None]  # a key, and for a tensor the offset of a chunk

_DCP = "torch.distributed.checkpoint"
_INDEX_CLASSES = {
    f"{_DCP}.filesystem._StorageInfo",
    f"{_DCP}.metadata.BytesStorageMetadata",
    f"{_DCP}.metadata.ChunkStorageMetadata",
    f"{_DCP}.metadata.Metadata",
    f"{_DCP}.metadata.MetadataIndex",
    f"{_DCP}.metadata.TensorProperties",
    f"{_DCP}.metadata.TensorStorageMetadata",
    f"{_DCP}.metadata._MEM_FORMAT_ENCODING",
    "torch.Size",
    "torch.serialization._get_layout",
}
_UNUSED_INDEX_CLASSES = {
    f"{_DCP}.metadata.StorageMeta",
    f"{_DCP}.planner.BytesIOWriteData",
    f"{_DCP}.planner.SavePlan",
    f"{_DCP}.planner.TensorWriteData",
    f"{_DCP}.planner.WriteItem",
    f"{_DCP}.planner.WriteItemType",
    f"{_DCP}.filesystem._StoragePrefix",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


class StoredTensor(NamedTuple):
    shape: Index
    dtype: torch.dtype
    chunks: list[Extent]


class Span(NamedTuple):
    """Where an entry lies in its payload file."""

    start: int
    length: int
    crc32: int


class _ChecksummingStream:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.crc32 = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        # The error is raised later, because torch.save would replace it with a message about the zip's position.
        if self.error is None:
            try:
                self.file.write(data)
                self.crc32 = zlib.crc32(data, self.crc32)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        """The file is flushed once, after its last entry."""


def write_payload(path: Path, entries: Iterable[tuple[EntryId, torch.Tensor | bytes]]) -> dict[EntryId, Span]:
    spans = {}
    with path.open("wb") as file:
        for entry, value in entries:
            start, stream = file.tell(), _ChecksummingStream(file)
            if isinstance(value, bytes):
                stream.write(value)
            else:
                host = value.cpu()
                # torch.save writes the whole storage behind a view.
                is_view = host.untyped_storage().nbytes() != host.nbytes
                torch.save(host.clone() if is_view else host, stream)  # type: ignore[arg-type]
            if stream.error:
                raise stream.error
            spans[entry] = Span(start, file.tell() - start, stream.crc32)
        file.flush()
        os.fsync(file.fileno())
    return spans


def build_index(tensors: Mapping[str, StoredTensor], spans_by_rank: list[dict[EntryId, Span]]) -> bytes:
    contents: dict[str, Any] = {
        key: dcp.TensorStorageMetadata(
            dcp.TensorProperties(dtype),
            torch.Size(shape),
            [dcp.ChunkStorageMetadata(torch.Size(offset), torch.Size(sizes)) for offset, sizes in chunks],
        )
        for key, (shape, dtype, chunks) in tensors.items()
    }
    places = {}
    for rank, spans in enumerate(spans_by_rank):
        name = payload_name(rank)
        for (key, offset), span in spans.items():
            places[dcp.MetadataIndex(key, offset)] = place = _StorageInfo(name, span.start, span.length)
            vars(place)["crc32"] = span.crc32
            if offset is None:
                contents[key] = dcp.BytesStorageMetadata()
    return pickle.dumps(dcp.Metadata(contents, storage_data=places), protocol=4)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _UNUSED_INDEX_CLASSES:
            return pickles.Placeholder
        if f"{module}.{name}" in _INDEX_CLASSES or (module == "torch" and type(vars(torch).get(name)) is torch.dtype):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a checkpoint's index")


def _check_opcodes(data: bytes) -> None:
    """Refuse a damaged length or memo number, for which the unpickler would allocate unbounded memory."""
    for opcode, number, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and number is not None and number > len(data):
            raise ValueError(f"it numbers an object {number}")


def _check_extent(key: str, shape: Index, chunks: list[Extent]) -> None:
    """Refuse a damaged shape, which could unstack into countless layers, or cut rows off an embedding."""
    ends = [max((offset[axis] + sizes[axis] for offset, sizes in chunks), default=0) for axis in range(len(shape))]
    may_be_padded = len(shape) == 1 and ends[0] < shape[0]  # as a flat buffer of the optimizer is
    if 0 not in shape and ends != list(shape) and not may_be_padded:
        raise ValueError(f"it gives '{key}' the shape {list(shape)}, and chunks that end at {ends}")


class Reader:
    """What a checkpoint holds, and checked access to its entries."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.tensors: dict[str, StoredTensor] = {}
        self.objects: set[str] = set()
        self._places: dict[EntryId, _StorageInfo] = {}
        self._file_sizes: dict[str, int] = {}
        data = directory.read(INDEX)
        try:
            if directory.is_upstream:  # its index has no checksum
                _check_opcodes(data)
            self._read_index(_IndexUnpickler(io.BytesIO(data)).load())
        except Exception as error:
            raise damaged(directory.path / INDEX, str(error)) from error

    def _read_index(self, index: dcp.Metadata) -> None:
        for key, item in index.state_dict_metadata.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                chunks = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in item.chunks]
                if self.directory.is_upstream:
                    _check_extent(key, tuple(item.size), chunks)
                self.tensors[key] = StoredTensor(tuple(item.size), item.properties.dtype, chunks)
            else:
                self.objects.add(key)
        for entry, place in index.storage_data.items():
            name = place.relative_path
            if "/" in name:
                raise ValueError(f"it points to {name}, outside its folder")
            self._places[entry.fqn, None if entry.offset is None else tuple(entry.offset)] = place
            self._file_sizes[name] = max(self._file_sizes.get(name, 0), place.offset + place.length)

    def read(self, entries: Iterable[EntryId]) -> Iterator[tuple[EntryId, Any]]:
        """Each entry's value, one at a time, in the order of the files."""
        by_file: dict[str, list[EntryId]] = {}
        for entry in entries:
            if entry not in self._places:
                raise damaged(self.directory.path / INDEX, f"it does not say where '{entry[0]}' lies")
            by_file.setdefault(self._places[entry].relative_path, []).append(entry)
        for name, wanted in by_file.items():
            path = self.directory.path / name
            try:
                with path.open("rb") as file:
                    if (size := os.fstat(file.fileno()).st_size) < self._file_sizes[name]:
                        raise damaged(path, f"it is truncated to {size} of {self._file_sizes[name]} bytes")
                    for entry in sorted(wanted, key=lambda entry: self._places[entry].offset):
                        yield entry, self._read_entry(file, entry)
            except OSError as error:
                raise damaged(path, str(error.strerror)) from error

    def _read_entry(self, file: BinaryIO, entry: EntryId) -> Any:
        place = self._places[entry]
        file.seek(place.offset)
        data = file.read(place.length)
        if not (
            pickles.zip_is_intact(data) if self.directory.is_upstream else zlib.crc32(data) == vars(place)["crc32"]
        ):
            raise damaged(self.directory.path / place.relative_path, f"the data of '{entry[0]}' fails its checksum")
        return self.directory.unpickle(data, place.relative_path)


def check_payloads_arrived(path: Path, spans_by_rank: list[dict[EntryId, Span]]) -> None:
    for rank, spans in enumerate(spans_by_rank):
        if not spans:
            continue
        try:
            # Opening, unlike stat, makes a network file system look again.
            with (path / payload_name(rank)).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            size = 0
        if size != sum(span.length for span in spans.values()):
            raise CheckpointError(
                f"Rank 0 does not see all that rank {rank} wrote to {path / payload_name(rank)}. "
                "Save to a folder that every node shares."
            )
