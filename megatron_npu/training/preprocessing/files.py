"""From the paths, folders and patterns that a user names to the files of a corpus."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from megatron_npu.errors import DataError

logger = logging.getLogger(__name__)

JSON, TEXT, CSV = (".jsonl", ".json", ".ndjson"), (".txt", ".text"), (".csv", ".tsv")
PARQUET, ARROW = (".parquet",), (".arrow", ".feather")
FORMATS = "JSON lines, a JSON array, plain text (.txt) or CSV, in UTF-8, or parquet or arrow; gzipped or not"
# What Hugging Face's `datasets` and our index cache keep beside the data.
_BOOKKEEPING = re.compile(r"(dataset_(info|infos|dict)|state)\.json|cache-.*\.arrow|\w{32}-.*-description\.json")


def extension_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(inputs: Sequence[str]) -> list[Path]:
    """The files named, with each pattern and folder replaced by its corpus files, in order of name."""
    files = []
    for name in map(os.fspath, inputs):
        for path in map(Path, [name] if os.path.exists(name) else sorted(glob.glob(name)) or [name]):
            if os.path.isdir(path):
                files += _files_under(path)
            elif os.path.isfile(path):
                files.append(path)
            else:
                fault = "is not a regular file" if os.path.exists(path) else "does not exist"
                raise DataError(f"{path} {fault}; give a file or a folder of {FORMATS}")
    return files


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise DataError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    data = [path for path in found if not _BOOKKEEPING.fullmatch(path.name)]
    files = [path for path in data if extension_of(path) in JSON + TEXT + PARQUET]
    # These often describe or repeat the corpus, so they count only where they are most of it.
    for kinds in (ARROW, CSV):
        if len(more := [path for path in data if extension_of(path) in kinds]) > len(files):
            files += more
    if not files:
        raise DataError(f"{folder} holds no corpus; put files of {FORMATS} in it")
    if others := sorted(set(found) - set(files)):
        names_shown = ", ".join(path.name for path in others[:5])
        logger.warning(f"leaving out {len(others)} files of other kinds in {folder}, such as {names_shown}")
    return sorted(files)
