"""Chooses the corpus among the files of a folder or a pattern, or refuses where that would be a guess."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.data.preprocessing.formats import (
    ARROW,
    COMPRESSED,
    CSV,
    FORMATS,
    JSON,
    PARQUET,
    READABLE,
    TEXT,
    extension_of,
    uncompressed_name,
)
from megatron_npu.training.data.preprocessing.records import read_values

logger = logging.getLogger(__name__)

_DATA = (*JSON, *TEXT, *PARQUET, *ARROW, *CSV)
_PROSE = (*TEXT, ".md", "")
_UNREAD_DATA = (
    *CSV,
    *ARROW,
    ".md",
    "",
    ".xlsx",
    ".xls",
    ".docx",
    ".pdf",
    ".html",
    ".xml",
    ".tar",
    ".tgz",
    ".7z",
    ".rar",
)
_UNREADABLE_SUFFIXES = (".7z", ".rar", ".snappy", ".lzo", ".z", ".part", ".partial", ".crdownload", ".incomplete")

_NOTE_WORDS = (
    r"read.?me|licen[cs]e|copying|change.?log|checksums?|(md5|sha\d*|b2|blake[23][bs]?|crc32).?(sums?)?"
    "|data(set)?.?card|说明|数据说明|许可证?"
)
# These names suggest a note, but a corpus may have them too.
_LIKELY_WORDS = (
    "licen[cs]es|copyright|notices?|authors|contributors|contributing|citations?|acknowledge?ments|manifest"
    "|data(set)?.?sheet|terms.of.(use|service)|release.notes"
    r"|cc.by(.(sa|nc|nd))*|(apache|[al]?gpl|cc0|odbl).\d"
)
_LIST_WORDS = "manifest|urls|links|file.?list|files|hashes|vocab|merges"
_COMMON_WORDS = (
    "notes?|about|info|description|sources?|provenance|credits|attribution|terms|todo|changes|version|log|stats"
    f"|statistics|summary|meta|metadata|schema|requirements|robots|{_LIST_WORDS}"
)
_QUALIFIER = r"[a-z]{2}|v?\d+|mit|apache|[al]?gpl\w*|bsd|cc0|odc|data|dataset|corpus|code|model|first|third.party"
_BEFORE, _AFTER = rf"_*(({_QUALIFIER})[-_. ])?", rf"([-_. ]({_QUALIFIER}))*( ?\(\d+\))?"
# Each matches a name in lower case, without its extension.
_NOTE = re.compile(rf"{_BEFORE}({_NOTE_WORDS}){_AFTER}|.*[-_.](md5|sha\d+)(sums?)?")
_PERHAPS_NOTE = re.compile(rf"{_BEFORE}({_LIKELY_WORDS}){_AFTER}|((data|dataset|corpus)[-_. ])?({_COMMON_WORDS})")
_HAS_NOTE_WORD = re.compile(rf"(.*[-_. ])?({_NOTE_WORDS}|{_LIKELY_WORDS}|{_COMMON_WORDS})([-_. ].*)?")
_SIDE_TABLE = re.compile(r"(.*[-_.])?(meta|metadata|stats|statistics|schema|config|info|index|croissant)")
_COPY = re.compile(r".*(\(\d+\)|copy( \d+)?|backup|副本)|copy of .*|all|full|combined|merged")
_COPY_FOLDER = re.compile(r".*(\(\d+\)|copy( \d+)?|副本)|(.*[-_. ])?(backups?|bak|old)")
_HELD_OUT = re.compile(r"(.*[-_./])?(test|valid|validation|val|dev|eval)([-_./].*)?")
# What Hugging Face's libraries, and we, keep beside the data.
_BOOKKEEPING = re.compile(
    r"(dataset_(info|infos|dict)|state|tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json"
    r"|cache-.*\.arrow|\w{32}-.*-description\.json|latest_checkpointed_iteration\.txt"
)
_CHECKSUM_LINE = re.compile(rb"([0-9a-f]{32,128} [ *]\S+|(MD5|SHA\d+) \(.*\) = [0-9a-f]{32,128})\s*$", re.MULTILINE)
_NOTE_BYTES = 2**20
_COMPARED_RECORDS = 100


def _stem(path: Path) -> str:
    name = uncompressed_name(path)
    return (name.stem if name.suffix.lower() in (*_DATA, ".md") else name.name).lower()


def _size(path: Path) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def is_note(path: Path) -> bool:
    """Whether the file is certainly a "note": a description of the data, a licence or a list of checksums."""
    if extension_of(path) in (*_PROSE, ".json", *CSV) and _NOTE.fullmatch(_stem(path)):
        return True
    return (path.stem.isupper() and _is_small_note(path)) or _lists_checksums(path)


def _is_small_note(path: Path) -> bool:
    return extension_of(path) in _PROSE and bool(_PERHAPS_NOTE.fullmatch(_stem(path))) and _size(path) < _NOTE_BYTES


def _lists_checksums(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.suffix.lower() in _PROSE and path.is_file():
            with path.open("rb") as file:
                return bool(_CHECKSUM_LINE.match(file.read(1024)))
    return False


class _Folder:
    def __init__(self, name: str, found: Sequence[Path], keys: Sequence[str]) -> None:
        self.name, self.found, self._keys = name, found, [key.casefold() for key in keys]
        self.is_pattern = not os.path.isdir(name)

    def listed(self, paths: Sequence[Path], most: int = 20) -> str:
        names = [str(path) if self.is_pattern else os.path.relpath(path, self.name) for path in paths[:most]]
        return ", ".join(names) + (f" and {len(paths) - most} more" if len(paths) > most else "")

    def refusal(self, problem: str, fix: str = "name the files to read, or a pattern for them") -> DataError:
        return DataError(f"{self.name} {problem}; {fix}. Its files are: {self.listed(self.found) or 'none'}")

    def first_records(self, path: Path, count: int = 1, takes_strings: bool = True) -> list[str]:
        """The first records' values under the keys. Errors are ignored here, as the real read reports them."""
        texts = []
        with contextlib.suppress(DataError, ConfigError), contextlib.closing(read_values(path, warns=False)) as values:
            for _, value in itertools.islice(values, count):
                if isinstance(value, dict):
                    parts = {name.casefold(): part for name, part in value.items() if part is not None}
                    texts += [repr(held)] if (held := [parts[key] for key in self._keys if key in parts]) else []
                elif isinstance(value, str) and takes_strings:
                    texts.append(repr([value]))
        return texts

    def folders_of(self, path: Path) -> list[str]:
        """The names of the folders that lead to a file, in lower case."""
        return self.listed([path]).lower().split(os.sep)[:-1]

    def is_named_as_copy(self, path: Path) -> bool:
        return bool(_COPY.fullmatch(_stem(path))) or any(map(_COPY_FOLDER.fullmatch, self.folders_of(path)))

    def repeats(self, files: Sequence[Path]) -> dict[Path, Path]:
        """Maps each duplicate to its original: same first records, and another format or the name of a copy."""
        forms = {path: (extension_of(path), path.suffix.lower(), self.is_named_as_copy(path)) for path in files}
        if len(set(forms.values())) < 2:
            return {}
        by_first_record: dict[int, list[Path]] = {}
        repeats = {}
        for path in files:
            if first_records := self.first_records(path):
                alike = by_first_record.setdefault(hash(first_records[0]), [])
                for earlier in itertools.islice((each for each in alike if forms[each] != forms[path]), 8):
                    pairs = zip(
                        *(self.first_records(each, _COMPARED_RECORDS) for each in (earlier, path)), strict=False
                    )
                    if all(first == second for first, second in pairs):
                        repeats[path] = earlier
                        break
                alike.append(path)
        return repeats


def choose_corpus(name: str, found: Sequence[Path], keys: Sequence[str], may_be_empty: bool = False) -> list[Path]:
    """The data among `found`, in order of name. `keys` are the columns that the reader wants."""
    folder = _Folder(name, found := sorted(found), keys)
    rest = [path for path in found if not (_BOOKKEEPING.fullmatch(path.name) or is_note(path))]
    kinds = READABLE if folder.is_pattern else _DATA
    readable = [path for path in rest if extension_of(path) in kinds]
    data = [path for path in readable if not _describes_data(path, folder)]
    if not data and not may_be_empty:
        data = readable or (rest if folder.is_pattern else [])
    files = _without_repeats(data, folder)
    if not files and not may_be_empty:
        has_pairs = any(path.suffix == ".idx" for path in found)
        fix = "name a .bin/.idx pair without its extension" if has_pairs else f"put files of {FORMATS} in it"
        raise folder.refusal("holds no corpus", fix)
    _check_plain_text(files, folder)
    _check_left_out(files, sorted(set(rest) - set(files)), folder)
    if others := sorted(set(found) - set(files)):
        logger.warning(f"leaving out {len(others)} files of {name} that are not its data: {folder.listed(others, 10)}")
    held_out = [path for path in files if _HELD_OUT.fullmatch(folder.listed([path]).lower())]
    if 0 < len(held_out) < len(files):
        logger.warning(f"reading all of {name} as one corpus, {folder.listed(held_out, 5)} too")
    return files


def _describes_data(path: Path, folder: _Folder) -> bool:
    """For a name that a corpus might have too: true for a small text, a list, or a table without the columns."""
    if extension_of(path) in _PROSE:
        is_licence = folder.folders_of(path)[-1:] in (["licenses"], ["licences"]) and _size(path) < _NOTE_BYTES
        return is_licence or _is_small_note(path) or bool(re.fullmatch(_LIST_WORDS, _stem(path)))
    is_named_so = _SIDE_TABLE.fullmatch(_stem(path)) or _PERHAPS_NOTE.fullmatch(_stem(path))
    is_table = extension_of(path) in (".json", *CSV)
    return bool(is_named_so) and is_table and not folder.first_records(path, takes_strings=False)


def _without_repeats(data: Sequence[Path], folder: _Folder) -> list[Path]:
    # Tables that are few, and archives, often describe the corpus or hold it a second time.
    main = [path for path in data if path.suffix.lower() not in COMPRESSED or path.suffix.lower() == ".gz"]
    files, few = [path for path in main if extension_of(path) not in ARROW + CSV], []
    for kinds in (ARROW, CSV):
        tables = [path for path in main if extension_of(path) in kinds]
        if len(tables) > len(files) and (not files or any(map(folder.first_records, tables))):
            files += tables
        else:
            few += tables
    archives = sorted(set(data) - set(main))
    if files:
        archives = [path for path in archives if extension_of(path) not in ARROW + CSV or folder.first_records(path)]
    repeats = folder.repeats([*files, *few, *archives])
    if twice := [path for path in files if path in repeats]:
        raise folder.refusal(f"holds the same records in {repeats[twice[0]].name} and in {twice[0].name}")
    few = [path for path in few if path not in repeats and folder.first_records(path)]
    if few and not folder.is_pattern:
        raise folder.refusal(f"has records in {few[0].name}, and others in files of another kind")
    return sorted(files + few + [path for path in archives if path not in repeats])


def _check_plain_text(files: Sequence[Path], folder: _Folder) -> None:
    """Refuses a small text file beside files of records, because it is more likely a note than data."""
    texts = [path for path in files if extension_of(path) in _PROSE]
    if 0 < len(texts) < len(files):
        text_bytes, all_bytes = (sum(map(_size, paths)) for paths in (texts, files))
        is_slight = text_bytes < min(_NOTE_BYTES, all_bytes / 100)
        for path in texts:
            is_named_so = _HAS_NOTE_WORD.fullmatch(_stem(path)) or (len(path.stem) > 3 and path.stem.isupper())
            if is_slight or (is_named_so and _size(path) < _NOTE_BYTES):
                raise folder.refusal(f"holds {path.name} beside files of records, and it may be data or a note")


def _check_left_out(files: Sequence[Path], others: Sequence[Path], folder: _Folder) -> None:
    stems = set(map(_stem, files))
    for path in others:
        inner = Path(path.stem)
        if path.suffix.lower() in _UNREADABLE_SUFFIXES and extension_of(inner) in _DATA and _stem(inner) not in stems:
            raise folder.refusal(
                f"holds {path.name}, which cannot be read", "unpack it, finish its download or remove it"
            )
    if files and all(extension_of(path) in TEXT for path in files):
        unread = [path for path in others if extension_of(path) in _UNREAD_DATA and _stem(path) not in stems]
        if sum(map(_size, unread)) > 10 * sum(map(_size, files)):
            raise folder.refusal(
                f"has far more in {folder.listed(unread, 3)}, which would be left out, than in its text"
            )
