"""Reads the `data` section of an `fsdp2` file: which files hold the data, and in which columns."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron_npu.core.datasets.utils import Blend, get_blend_from_list
from megatron_npu.errors import ConfigError
from megatron_npu.options import misspelt
from megatron_npu.training.data.chats.schema import COLUMNS
from megatron_npu.training.data.preprocessing.files import find_files
from megatron_npu.training.flags.fsdp2 import Settings

_DATASET_KEYS = ("file_name", "columns", "formatting")


@dataclasses.dataclass(frozen=True)
class FileSource:
    """The data is either a `blend` of indexed datasets or raw `files`.

    With `is_joined`, documents are concatenated and cut to one length. `without_effect` lists the keys that do nothing.
    """

    blend: Blend | None
    files: list[Path]
    columns: dict[str, str]
    is_joined: bool
    without_effect: list[str]


def _unknown(name: str, where: str, known: Sequence[str]) -> ConfigError:
    meant = misspelt(name, known)
    fix = f"the nearest valid one is {where}.{meant}" if meant else f"the valid ones are {', '.join(known)}"
    return ConfigError(f"unknown key {where}.{name}; {fix}")


def _paths_and_columns(dataset: Any) -> tuple[list[str], dict[str, str]]:
    if not isinstance(dataset, dict):
        return dataset, {}
    if unknown := [key for key in dataset if key not in _DATASET_KEYS]:
        raise _unknown(str(unknown[0]), "data.dataset", _DATASET_KEYS)
    names, columns = dataset.get("file_name"), dataset.get("columns") or {}
    paths: list[Any] = names if isinstance(names, list) else [names]
    if not paths or not all(isinstance(path, str) for path in paths):
        raise ConfigError(f"data.dataset.file_name is {names!r:.60}; give a path, or a list of them")
    if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
        raise ConfigError(f"data.dataset.columns is {columns!r:.60}; map parts to the records' keys, as in text: body")
    if unknown := [key for key in columns if key not in COLUMNS]:
        raise _unknown(str(unknown[0]), "data.dataset.columns", list(COLUMNS))
    return paths, columns


def find_source(settings: Settings) -> FileSource:
    data, is_pretraining = settings.data, settings.training.stage == "pt"
    words, columns = _paths_and_columns(data.dataset)
    if set(columns) == {"prompt"} and settings.training.stage != "dpo":
        columns = {"text": columns["prompt"]}
    paths, weights = get_blend_from_list(words) or ([], None)
    prefixes = [path[:-4] if path.endswith((".bin", ".idx")) else path for path in paths]
    is_indexed = [any(os.path.exists(f"{prefix}.{end}") for end in ("bin", "idx")) for prefix in prefixes]
    keys = [columns.get("text", "text")] if is_pretraining else [*columns.values(), *itertools.chain(*COLUMNS.values())]
    raw = [path for path, found in zip(paths, is_indexed, strict=True) if not found]
    files = find_files(raw, keys, may_repeat=True)
    if files and (weights or any(is_indexed)):
        raise ConfigError(
            f"data.dataset blends {files[0]} by weight or with .bin/.idx files; run `megatron-npu preprocess` on it"
        )
    is_joined = not files or (is_pretraining and data.packing is not False)
    idle = {
        "data.split: Without training.eval_steps, only the first share is read.": not settings.training.eval_steps
        and any(parse_and_normalize_split(data.split)[1:]),
        "training.eval_iters: It needs training.eval_steps.": settings.training.eval_iters
        and not settings.training.eval_steps,
        "data.dataset.formatting: It follows from each record.": isinstance(data.dataset, dict)
        and "formatting" in data.dataset,
        "data.dataset.columns: Indexed files have none.": columns and not files,
        "data.packing: Indexed documents are always joined.": data.packing is False and not files,
        "data.template: Plain text has none.": data.template and (is_pretraining or not files),
        "data.preprocessing_num_workers: Only stage pt's text needs them.": data.preprocessing_num_workers
        and not (files and is_joined),
    }
    blend = None if files else (prefixes, weights)
    return FileSource(blend, files, columns, is_joined, [note for note, holds in idle.items() if holds])
