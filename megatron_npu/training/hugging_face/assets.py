"""The small files that travel with a model: its config, tokenizer, chat template and generation config."""

import argparse
import atexit
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import CheckpointError
from megatron_npu.training.tokenizer import build_tokenizer

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "vocab.txt"),
    *("*.tiktoken", "tokenization_*.py", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_ALL_FILES = (CONFIG, GENERATION_CONFIG, *_TOKENIZER_FILES)
_HUGGING_FACE_TOKENIZERS = ("HuggingFaceTokenizer", "PretrainedFromHF")


def is_hugging_face_folder(path: str | Path | None) -> bool:
    """A folder of checkpoints is not one, even if someone has copied a config into it."""
    from megatron_npu.training.checkpointing.folders import TRACKER  # that package imports this one

    return path is not None and os.path.isfile(Path(path) / CONFIG) and not (Path(path) / TRACKER).exists()


def has_tokenizer(folder: str | Path) -> bool:
    return any((Path(folder) / name).is_file() for name in _VOCABULARIES)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error


def _read(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): read_file(path) for path in paths}


def read_assets(folder: str | Path) -> dict[str, bytes]:
    return _read(Path(folder), _ALL_FILES)


def assets_for(args: argparse.Namespace) -> dict[str, bytes]:
    """What a run from scratch carries: its tokenizer, if transformers can read that."""
    kind = args.tokenizer_type
    paths = args.tokenizer_model, args.tokenizer_name_or_path
    if not (given := next(filter(None, reversed(paths) if kind == "PretrainedFromHF" else paths), None)):
        return {}
    path = Path(given)
    if kind in _HUGGING_FACE_TOKENIZERS:
        return _read(path.parent if path.is_file() else path, _TOKENIZER_FILES)
    return {"tokenizer.model": read_file(path)} if kind == "Llama2Tokenizer" else {}


def write_assets(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        # The names come from a checkpoint, and must not lead out of the folder.
        if ".." in name or name.startswith("/") or not any(fnmatch.fnmatch(name, each) for each in _ALL_FILES):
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
        path = folder / "tokenizer.model" if kind == "Llama2Tokenizer" else folder
        if kind in (*_HUGGING_FACE_TOKENIZERS, "Llama2Tokenizer") and has_tokenizer(folder) and path.exists():
            args = argparse.Namespace(**vars(args) | {"tokenizer_model": str(path), "tokenizer_name_or_path": None})
        return build_tokenizer(args)
