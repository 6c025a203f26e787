"""The small files that travel with a model: its config, tokenizer, chat template and generation config."""

import argparse
import atexit
import contextlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import CheckpointError, ConfigError, DataError
from megatron_npu.training.checkpointing.folders import TRACKER
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.named import NamedTemplate
from megatron_npu.training.flags.stage import stage_of
from megatron_npu.training.tokenizer import build_tokenizer
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "prophetnet.tokenizer"),
)
_CHAT_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *_CHAT_TEMPLATES,
    *(_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt", "*.tiktoken", "*.spm"),
    *("*.model", "*vocab*.json", "*vocab*.txt"),
    *("bpe.codes", "emoji.json", "normalizer.json", "word_shape.json", "word_pronunciation.json", "tokenization_*.py"),
)
_CODE = "*.py"  # travels only with a config that names it
_ALL_FILES = (CONFIG, GENERATION_CONFIG, "*processor_config.json", *_TOKENIZER_FILES)
_HUGGING_FACE_TOKENIZERS = ("HuggingFaceTokenizer", "PretrainedFromHF")
# The tokenizers that are one file, and its name in a model's folder.
TOKENIZER_FILE = {"Llama2Tokenizer": "tokenizer.model", "MagistralTokenizer": "tekken.json"}


def is_hugging_face_folder(path: str | Path | None) -> bool:
    """A folder of checkpoints is not one, even if someone has copied a config into it."""
    return path is not None and os.path.isfile(Path(path) / CONFIG) and not (Path(path) / TRACKER).exists()


def has_tokenizer(folder: str | Path) -> bool:
    return any((Path(folder) / name).is_file() for name in _VOCABULARIES)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error


def _read(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir())
    files = {path.relative_to(folder).as_posix(): read_file(path) for path in paths}
    if any(b'"auto_map"' in files.get(name, b"") for name in (CONFIG, _TOKENIZER_CONFIG)):
        files |= _read(folder, [_CODE])
    return files


def _is_one_of(name: str, patterns: Iterable[str]) -> bool:
    return any(PurePosixPath(f"/{name}").match(f"/{pattern}") for pattern in patterns)


def read_assets(folder: str | Path) -> dict[str, bytes]:
    return _read(Path(folder), _ALL_FILES)


def read_tokenizer(place: str | Path) -> dict[str, bytes]:
    """The files of a Hugging Face tokenizer, given its folder, a file in that, or its name in the cache."""
    if not (path := Path(place)).exists():
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # not the name of a repository
            found = (try_to_load_from_cache(str(place), name) for name in _VOCABULARIES)
            path = next((Path(each) for each in found if isinstance(each, str)), path)
    return _read(path.parent if path.is_file() else path, _TOKENIZER_FILES)


def assets_for(args: argparse.Namespace) -> dict[str, bytes]:
    """The files of a run's tokenizer, if transformers can read that."""
    kind = args.tokenizer_type
    if kind == "GPT2BPETokenizer" and args.vocab_file and args.merge_file:
        settings = b'{"tokenizer_class": "GPT2Tokenizer"}\n'
        files = {"vocab.json": args.vocab_file, "merges.txt": args.merge_file}
        return {name: read_file(Path(path)) for name, path in files.items()} | {_TOKENIZER_CONFIG: settings}
    if not (given := _tokenizer_path(args)):
        return {}
    if kind in _HUGGING_FACE_TOKENIZERS:
        return read_tokenizer(given)
    return {TOKENIZER_FILE[kind]: read_file(Path(given))} if kind in TOKENIZER_FILE else {}


def _tokenizer_path(args: argparse.Namespace) -> str | None:
    paths = args.tokenizer_model, args.tokenizer_name_or_path
    return next(filter(None, reversed(paths) if args.tokenizer_type == "PretrainedFromHF" else paths), None)


def json_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(files.get(name, b"{}")).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"the model's {name} is not a JSON object ({error}); fix it") from error


def with_json(files: Mapping[str, bytes], name: str, content: Mapping[str, Any]) -> dict[str, bytes]:
    """A file that says this already stays as it is, byte for byte."""
    if content == json_object(files, name):
        return dict(files)
    return {**files, name: (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()}


def with_dtype(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """transformers casts the weights to the config's dtype, of which each version has its own key."""
    parts = {key: with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)}
    names = {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if config.get(key)}
    return {**config, **parts, **names}


def end_tokens(config: Mapping[str, Any]) -> list[int]:
    listed = config.get("eos_token_id")
    return listed if isinstance(listed, list) else [] if listed is None else [listed]


def with_tokenizer(files: Mapping[str, bytes], tokenizer: Mapping[str, bytes], end: int | None) -> dict[str, bytes]:
    """A model's files with the tokenizer from `tokenizer`, whose end token is `end`, in place of their own.

    The old tokenizer's files are dropped, since transformers would mix the two. If the vocabulary is the same and
    `tokenizer` has no chat template, the old template stays.
    """
    common = [name for name in _VOCABULARIES if name in files and name in tokenizer]
    is_same = bool(common) and all(files[name] == tokenizer[name] for name in common)
    has_template = b'"chat_template"' in tokenizer.get(_TOKENIZER_CONFIG, b"")
    has_template = has_template or any(_is_one_of(name, _CHAT_TEMPLATES) for name in tokenizer)
    kept = _CHAT_TEMPLATES if is_same and not has_template else ()
    result = {name: x for name, x in tokenizer.items() if _is_one_of(name, (*_TOKENIZER_FILES, _CODE))}
    result |= {name: x for name, x in files.items() if not _is_one_of(name, _TOKENIZER_FILES)}
    result |= {name: x for name, x in files.items() if _is_one_of(name, kept)}
    for name in (CONFIG, GENERATION_CONFIG) if end is not None and not is_same else ():
        if (listed := end_tokens(config := json_object(files, name))) and end not in listed:
            result = with_json(result, name, config | {"eos_token_id": end})
    return result


def with_tokenizer_of(files: Mapping[str, bytes], args: argparse.Namespace, tokenizer: Any) -> dict[str, bytes]:
    """A model's files with the tokenizer of a `pretrain` run, and with its chat format if it is a run on records.

    A tokenizer that transformers cannot read leaves them none.
    """
    kind = args.tokenizer_type
    if kind in (None, "NullTokenizer"):  # the ids were made elsewhere, presumably by the model's own
        return dict(files)
    if kind not in _HUGGING_FACE_TOKENIZERS:
        paths = [args.vocab_file, args.merge_file] if kind == "GPT2BPETokenizer" else [_tokenizer_path(args)]
        if all(path and read_file(Path(path)) in files.values() for path in paths):  # the model's, by another reader
            return dict(files)
    end = None
    with contextlib.suppress(DataError):
        end = tokenizer and tokenizer.eod
    files = with_tokenizer(files, assets_for(args), end)
    if (stage := stage_of(args)) and not args.mock_data and isinstance(tokenizer, HuggingFaceTokenizer):
        with contextlib.suppress(ConfigError):  # prepared files may be of a template that we lack, as start-up has said
            chosen = ChatFormat.choose(tokenizer.tokenizer, args.prompt_type, args.enable_thinking)
            return with_chat_format(files, chosen, pairs=stage == "dpo")
    return dict(files)


def with_chat_format(files: Mapping[str, bytes], chat_format: ChatFormat, pairs: bool = False) -> dict[str, bytes]:
    """A model's files with the template that it is tuned with, and set to stop where that ends an answer."""
    result = dict(files)
    if (template := chat_format.jinja(pairs)) is not None:
        result = {name: content for name, content in files.items() if not _is_one_of(name, _CHAT_TEMPLATES)}
        result["chat_template.jinja"] = template.encode()
        settings = {key: x for key, x in json_object(files, _TOKENIZER_CONFIG).items() if key != "chat_template"}
        result = with_json(result, _TOKENIZER_CONFIG, settings)
    ends = []
    with contextlib.suppress(DataError):  # a template that fails was not needed, or the run would have stopped
        ends = chat_format.end_ids
    if ends and isinstance(chat_format.template, NamedTemplate) and ends[0] != chat_format.tokenizer.eos_token_id:
        token = {"eos_token": chat_format.tokenizer.convert_ids_to_tokens(ends[0])}
        for name in {_TOKENIZER_CONFIG, "special_tokens_map.json"} & result.keys():
            result = with_json(result, name, json_object(result, name) | token)
    return _stopping_at(result, ends)


def _stopping_at(files: dict[str, bytes], ends: list[int]) -> dict[str, bytes]:
    """The earlier end tokens stay. config.json keeps to one id, as some models read no list there."""
    config = json_object(files, CONFIG)
    inherited: dict[str, Any] = {
        key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config
    }
    generation = json_object(files, GENERATION_CONFIG) if GENERATION_CONFIG in files else inherited
    if set(ends) <= set(listed := end_tokens(generation)):
        return files
    generation.pop("_from_model_config", None)  # or transformers may prefer config.json
    files = with_json(files, GENERATION_CONFIG, generation | {"eos_token_id": list(dict.fromkeys(ends + listed))})
    if isinstance(config.get("eos_token_id"), int):
        files = with_json(files, CONFIG, config | {"eos_token_id": ends[0]})
    return files


def warn_of_tokenizer(args: argparse.Namespace, files: Mapping[str, bytes]) -> None:
    kind = getattr(args, "tokenizer_type", None)
    if kind not in (None, "NullTokenizer") and not any(_is_one_of(name, _TOKENIZER_FILES) for name in files):
        warnings.warn(f"transformers cannot read the run's {kind}, so the export has no tokenizer", stacklevel=3)


def write_assets(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        # The names come from a checkpoint, and must not lead out of the folder.
        if ".." in name or name.startswith("/") or not _is_one_of(name, (*_ALL_FILES, _CODE)):
            raise CheckpointError(f"the checkpoint carries a file named {name!r}, which is no part of a model")
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def use_tokenizer(args: argparse.Namespace, folder: str | Path) -> None:
    args.tokenizer_type = "HuggingFaceTokenizer"
    args.tokenizer_model = args.tokenizer_model or args.tokenizer_name_or_path or str(folder)


def restore_tokenizer(args: argparse.Namespace, files: Mapping[str, bytes]) -> None:
    """Unless `args` chooses a tokenizer, point it at a copy of the one in `files`, which lasts as the process does."""
    if args.tokenizer_type is None and any(name in files for name in _VOCABULARIES):
        folder = Path(tempfile.mkdtemp(prefix="tokenizer_"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        write_assets(files, folder)
        use_tokenizer(args, folder)


def carried_tokenizer(args: argparse.Namespace, files: Mapping[str, bytes]) -> MegatronTokenizer:
    """A checkpoint's tokenizer, from the files that it carries if they hold it, and else from the stored paths."""
    kind = getattr(args, "tokenizer_type", None)
    with tempfile.TemporaryDirectory() as name:
        write_assets(files, folder := Path(name))
        path = folder / TOKENIZER_FILE[kind] if kind in TOKENIZER_FILE else folder
        if kind in (*_HUGGING_FACE_TOKENIZERS, *TOKENIZER_FILE) and has_tokenizer(folder) and path.exists():
            args = argparse.Namespace(**vars(args) | {"tokenizer_model": str(path), "tokenizer_name_or_path": None})
        return build_tokenizer(args)
