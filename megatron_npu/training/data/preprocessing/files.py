"""From the paths, folders and patterns that a user names to the files of a corpus."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from megatron_npu.errors import DataError
from megatron_npu.training.data.preprocessing.folders import choose_corpus, is_note
from megatron_npu.training.data.preprocessing.formats import FORMATS

logger = logging.getLogger(__name__)


def matches_of(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True)) if glob.has_magic(pattern) else []


def find_files(inputs: Sequence[str], keys: Sequence[str] = ("text",), may_repeat: bool = False) -> list[Path]:
    """The files named, with each pattern and folder replaced by its corpus files, in order of name.

    A file counts once, however many ways lead to it; with `may_repeat`, once for each time that one name is given.
    """
    names = without_notes(list(map(os.fspath, inputs)))
    first_names: dict[str, str] = {}
    files, repeated = [], []
    for name in names:
        for path in _files_of(name, keys):
            is_new = (real := os.path.realpath(path)) not in first_names
            if is_new or (may_repeat and first_names[real] == name):
                files.append(path)
                first_names[real] = name
            else:
                repeated.append(path)
    if repeated:
        logger.warning(f"{len(repeated)} files are named more than once, such as {repeated[0]}; each is read once")
    return files


def without_notes(names: Sequence[str]) -> list[str]:
    """Drops READMEs, licences and the like ("notes"), which a shell includes when it expands `data/*`.

    A note is kept if no other file of its folder is named, since the user then asked for it.
    """
    notes = {name for name in names if os.path.isfile(name) and is_note(Path(name))}
    data_folders = {os.path.dirname(name) for name in names if name not in notes}
    if left_out := {name for name in notes if os.path.dirname(name) in data_folders}:
        logger.warning(f"leaving out {len(left_out)} notes beside the data: {', '.join(sorted(left_out)[:10])}")
    return [name for name in names if name not in left_out]


def _files_of(name: str, keys: Sequence[str]) -> list[Path]:
    if os.path.isfile(name):
        return [Path(name)]
    if os.path.isdir(name):
        return choose_corpus(name, _each_once(list(_files_under(name))), keys)
    if os.path.exists(name) or not (matches := matches_of(name)):
        fault = "is not a regular file" if os.path.exists(name) else "does not exist"
        raise DataError(f"{name or repr(name)} {fault}; give a file or a folder of {FORMATS}")
    is_recursive = "**" in name  # then the files of each folder are among the matches
    loose = _each_once([Path(match) for match in matches if not os.path.isdir(match)])
    folders = [match for match in matches if os.path.isdir(match) and not os.path.exists(f"{match}.idx")]  # a cache
    if is_recursive and loose:
        folders = []
    by_match = {str(path): [path] for path in choose_corpus(name, loose, keys, may_be_empty=bool(folders))}
    by_match |= {str(Path(folder)): _files_of(folder, keys) for folder in folders}
    return _each_once([path for match in matches for path in by_match.get(str(Path(match)), ())])


def _each_once(paths: Sequence[Path]) -> list[Path]:
    """Keeps one of the paths that lead to the same file, and prefers a path that is not a symbolic link."""
    chosen: dict[str, Path] = {}
    for path in paths:
        real = os.path.realpath(path)
        if real not in chosen or (chosen[real].is_symlink() and not path.is_symlink()):
            chosen[real] = path
    kept = set(chosen.values())
    return [path for path in dict.fromkeys(paths) if path in kept]


def _files_under(folder: str) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise DataError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    root = Path(folder).resolve()
    visited = {root, *root.parents}  # a link may lead back up
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        unvisited = []
        for name in sorted(name for name in folders if not name.startswith(".")):
            if (real := Path(parent, name).resolve()) not in visited:
                visited.add(real)
                unvisited.append(name)
        folders[:] = unvisited
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
