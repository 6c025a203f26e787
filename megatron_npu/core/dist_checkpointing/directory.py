"""A checkpoint's folder: its small files, and the marker that makes it a checkpoint."""

import errno
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_npu.core.dist_checkpointing import pickles
from megatron_npu.errors import CheckpointError

FORMAT = "megatron_npu"
FORMAT_VERSION = 1
MARKER = "metadata.json"
COMMON = "common.pt"
INDEX = ".metadata"
RANK_FILE = "model_optim_rng.pt"
_UNFINISHED_MARKER = f"{MARKER}.unfinished"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def payload_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint file {path} cannot be used: {cause}. Restore it from a copy, or load an earlier checkpoint."
    )


@dataclass(frozen=True)
class Directory:
    """A complete checkpoint."""

    path: Path
    checksums: dict[str, int] | None  # of the small files; None if upstream wrote them

    @property
    def is_upstream(self) -> bool:
        return self.checksums is None

    @classmethod
    def open(cls, checkpoint_dir: str | os.PathLike[str]) -> "Directory":
        path = Path(checkpoint_dir)
        if not (path / MARKER).is_file():
            cause = f"it has no {MARKER}, which a save writes last" if path.is_dir() else "there is no such folder"
            raise CheckpointError(f"{path} is not a complete checkpoint: {cause}. Name the folder of a finished save.")
        try:
            marker = dict(json.loads((path / MARKER).read_bytes()))
        except OSError as error:
            raise damaged(path / MARKER, str(error.strerror)) from error
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(path / MARKER, f"it is not a JSON object ({error})") from error
        version, checksums = marker.get("format_version"), marker.get("crc32")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path / MARKER} gives format version {version}, and this release of megatron_npu reads up to "
                f"version {FORMAT_VERSION}. Upgrade megatron_npu."
            )
        for name, expected in _BACKENDS.items():
            if marker.get(name) != expected:
                raise CheckpointError(
                    f"{path / MARKER} gives {name} {marker.get(name)!r}, and only {expected!r} can be read. "
                    "Save the checkpoint again with --ckpt-format torch_dist."
                )
        if marker.keys().isdisjoint(("format", "format_version", "crc32")):
            return cls(path, None)
        if (marker.get("format"), version) != (FORMAT, FORMAT_VERSION) or not isinstance(checksums, dict):
            raise damaged(path / MARKER, "its format, format_version or crc32 is not valid")
        return cls(path, checksums)

    def read(self, name: str) -> bytes:
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise damaged(self.path / name, str(error.strerror)) from error
        if self.checksums is not None and zlib.crc32(data) != self.checksums.get(name):
            raise damaged(self.path / name, f"it does not match its checksum in {MARKER}")
        return data

    def read_common(self) -> dict[str, Any]:
        data = self.read(COMMON)
        if self.is_upstream and not pickles.zip_is_intact(data):
            raise damaged(self.path / COMMON, "it fails its checksum")
        return self.unpickle(data, COMMON)

    def unpickle(self, data: bytes, name: str) -> Any:
        try:
            return pickles.loads_foreign(data) if self.is_upstream else pickles.loads(data)
        except Exception as error:
            raise damaged(self.path / name, pickles.explain(error)) from error


def is_ours(path: Path) -> bool:
    """Whether this project has finished a save to the folder."""
    try:
        return not Directory.open(path).is_upstream
    except CheckpointError:
        return False


def is_unfinished(path: Path) -> bool:
    """Whether the folder is empty, or holds a save of this project that has not finished."""
    if not path.is_dir() or (path / MARKER).exists():
        return False
    return (path / _UNFINISHED_MARKER).exists() or not any(path.iterdir())


def holds_rank_files(path: Path) -> bool:
    """Whether the folder is a checkpoint in upstream's `torch` format."""
    return any(path.glob(f"mp_rank_*/{RANK_FILE}"))


def check_is_free(path: Path) -> None:
    is_plain_dcp = (path / INDEX).exists() and not (path / _UNFINISHED_MARKER).exists()
    if (path / MARKER).exists() or is_plain_dcp:
        raise CheckpointError(f"{path} already holds a checkpoint. Save to another folder, or delete this one first.")


def begin(path: Path) -> None:
    """Mark the folder as an unfinished save, and delete the payloads that an interrupted save left in it."""
    path.mkdir(parents=True, exist_ok=True)
    (path / _UNFINISHED_MARKER).touch()
    for stale in path.glob("__*.distcp"):
        stale.unlink()


def publish(path: Path, files: dict[str, bytes]) -> None:
    """Write the small files and then, once everything else is on disk, the marker."""
    checksums = {name: zlib.crc32(data) for name, data in files.items()}
    marker = _BACKENDS | {"format": FORMAT, "format_version": FORMAT_VERSION, "crc32": checksums}
    for name, data in (files | {_UNFINISHED_MARKER: json.dumps(marker).encode()}).items():
        with (path / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    sync_folder(path)
    (path / _UNFINISHED_MARKER).replace(path / MARKER)
    sync_folder(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and a parent need not be readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
