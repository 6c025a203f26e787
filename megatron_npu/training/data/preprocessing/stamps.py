"""Decides whether tokenized files are up to date, from a stamp file that records their input and tokenizer."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.datasets.indexed_dataset import get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import DataError, named
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig

_TOKENIZER_FILE = re.compile(r"(tokeniz|vocab|merges|special_tokens|added_tokens).*|.*\.(model|tiktoken)")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def refresh_outputs(
    config: PreprocessConfig,
    outputs: Sequence[str],
    recipes: Sequence[dict[str, Any]],
    write: Callable[[list[str]], None],
) -> None:
    """Call `write` with the input's files, unless the stamp shows that `outputs` are up to date.

    A recipe holds the settings that affect the tokens. Outputs of any of `recipes` are accepted, and new outputs are
    stamped with the first.
    """
    prefix = outputs[0]
    stamp = Path(prefix).with_name(f".{Path(prefix).name}.source.json")
    try:
        files = [(path, path.stat()) for path in config.files()]
        source = {
            "files": [[path.name, status.st_size, status.st_mtime_ns] for path, status in files],
            "input": [os.path.relpath(path, Path(prefix).parent) for path in config.input],
        }
        if stamp.is_file() and stamp.read_bytes() in (_describe(source | each, outputs) for each in recipes):
            return
        print(f"tokenizing {' '.join(config.input)} into {prefix}; later starts reuse that", flush=True)
        if stamp.is_file():
            stamp.unlink()
        write([str(path) for path, _ in files])
        stamp.write_bytes(_describe(source | recipes[0], outputs))
    except OSError as error:
        raise DataError(
            f"cannot use {error.filename}: {error.strerror}; fix that, or change {named('--output-prefix')}"
        ) from None


def _describe(source: dict[str, Any], outputs: Sequence[str]) -> bytes:
    """The source, and enough of the output to notice that something else has replaced it."""
    ends = []
    for path in (path_of(prefix) for prefix in outputs for path_of in (get_bin_path, get_idx_path)):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                ends.append([os.path.getsize(path), hashlib.sha256(file.read(2**20)).hexdigest()])
    return json.dumps({**source, "output": ends}, sort_keys=True).encode()


def _file_digest(path: Path, without: Collection[str]) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    if without and path.name in _SETTINGS_FILES:
        with contextlib.suppress(ValueError, AttributeError):  # then the tokenizer has not read it
            kept = {key: value for key, value in json.loads(content).items() if key not in without}
            content = json.dumps(kept, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def fingerprint(tokenizer: MegatronTokenizer, without: Collection[str] = ()) -> dict[str, Any]:
    """The tokenizer's settings and the hashes of its files. `without` lists keys of its JSON settings to ignore."""
    contents = []
    for path in map(Path, tokenizer.unique_identifiers["tokenizer_path"]):
        files = sorted(each for each in path.glob("*") if _TOKENIZER_FILE.fullmatch(each.name)) or [path]
        contents += [_file_digest(each, without) if each.is_file() else each.name for each in files]
    return {**tokenizer.unique_identifiers, "tokenizer_path": contents, "size": tokenizer.vocab_size}
