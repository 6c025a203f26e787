"""The kinds of corpus file, and their bytes once they are decompressed."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from megatron_npu.errors import ConfigError, DataError

JSON, TEXT, CSV = (".jsonl", ".json", ".ndjson"), (".txt", ".text"), (".csv", ".tsv")
PARQUET, ARROW = (".parquet",), (".arrow", ".feather")
READABLE = (*JSON, *TEXT, *CSV, *PARQUET, *ARROW, ".md", "")
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".br", ".zip")
FORMATS = "JSON lines, a JSON array, plain text (.txt) or CSV, in UTF-8, or parquet or arrow; compressed or not"
# pyarrow, gzip and bz2 raise OSError too, without a number.
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_SIGNATURES = {
    ".gz": rb"\x1f\x8b",
    ".bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    ".xz": rb"\xfd7zXZ\x00",
    ".zst": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    ".lz4": rb"\x04\x22\x4d\x18",
}
_ARROW_CODECS = {".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}


def uncompressed_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name)


def extension_of(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def import_pyarrow(path: Path, module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"reading {path} needs pyarrow; run: pip install 'megatron-npu[hf]'") from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], Any, str]]:
    """The file, a decompressed stream of it, and the contents' extension. Magic bytes override the file's name."""
    with path.open("rb") as file:
        head = file.peek(16)
        compression = next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)
        if compression is None and path.suffix.lower() in (".br", ".lzma", ".zip"):
            compression = path.suffix.lower()
        if compression == ".zip":
            with zipfile.ZipFile(file) as archive, _only_member(archive, path) as member:
                yield file, member, extension_of(Path(member.name)) or extension_of(path)
        else:
            with _decompressed(file, compression, path) as stream:
                yield file, stream, extension_of(path)


def _decompressed(file: IO[bytes], compression: str | None, path: Path) -> Any:
    if compression in _ARROW_CODECS:
        return import_pyarrow(path).CompressedInputStream(file, _ARROW_CODECS[compression])
    if compression == ".gz":
        return gzip.GzipFile(fileobj=file)
    if compression == ".bz2":
        return bz2.BZ2File(file)
    return lzma.LZMAFile(file) if compression else file


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise DataError(f"{path} holds {len(names)} files, {names!r:.200}; unpack it, and give the folder")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that zipfile lacks
        raise DataError(f"cannot unpack {path} ({error}); unpack it yourself") from None
