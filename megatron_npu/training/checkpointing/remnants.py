"""Refuses a folder that shows traces of weights but cannot be loaded, so that it never means random weights.

Only files of a checkpoint or a model count. Logs, metrics, a claim and our own unfinished saves do not.
"""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.errors import CheckpointError, named

_CHECKPOINT_PARTS = (
    directory.INDEX,
    directory.COMMON,
    "*.distcp",
    "mp_rank_*",
    directory.RANK_FILE,
    "distrib_optim.pt",
)
_WEIGHTS = (
    "*.safetensors",
    "*.safetensors.*",
    "*.index.json",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.pth",
    "*.gguf",
)
_OTHER_FORMATS = ("*.pt", "*.ckpt", "*.nemo", "*.zip", "*.tar", "*.tar.*", "*.tgz")
_MODEL_FILES = ("generation_config.json", "tokenizer_config.json", "adapter_config.json")
_FINISHED_SAVE = re.compile(r"iter_[0-9]+|release")
_DEPTH = 3  # Hugging Face's cache keeps a model in snapshots/REVISION/, and fsdp2 a checkpoint in checkpoints/iter_N/
_MOST_FOLDERS = 1000


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)})


def _has_marker(folder: Path) -> bool:
    """Other programs write a metadata.json too."""
    return (folder / directory.MARKER).is_file() and b"sharded_backend" in (folder / directory.MARKER).read_bytes()


def require_no_part_of_checkpoint(folder: Path) -> None:
    """Given a folder that is not a complete checkpoint, refuse it if it holds part of one."""
    if not (parts := _matching(folder, _CHECKPOINT_PARTS) + [directory.MARKER] * _has_marker(folder)):
        return
    if directory.is_unfinished(folder):
        raise CheckpointError(f"{folder} is a save that was interrupted; name the folder above it, or a finished save")
    if any(part.startswith("mp_rank_") or part.endswith(("_rng.pt", "_optim.pt")) for part in parts):
        lacking = f"mp_rank_*/{directory.RANK_FILE}"
    else:
        lacking = " and no ".join(name for name in (directory.INDEX, directory.MARKER) if not (folder / name).is_file())
    raise CheckpointError(
        f"{folder} holds part of a checkpoint ({', '.join(parts[:3])}), but no {lacking}. Copy the checkpoint again, "
        "whole" + (f": `cp *` leaves out {directory.INDEX}" if directory.INDEX in lacking else "")
    )


def require_no_weights(load: Path, is_also_save: bool) -> None:
    """Refuse a `--load` that gave no weights but seems to have some. `--save` may hold other runs and a tokenizer."""
    given = f"{named('--load')} {load}"
    if load.is_symlink() and not load.exists():
        raise CheckpointError(f"{given} is a link to {load.readlink()}, which is not there; fix the link")
    if load.exists() and not load.is_dir():
        raise CheckpointError(f"{given} is a file; name the folder of the checkpoint or the model")
    if _FINISHED_SAVE.fullmatch(load.name) and not is_also_save:
        raise CheckpointError(f"{given} is {'empty' if load.exists() else 'not there'}; name a finished save")
    if parts := _matching(load, _WEIGHTS if is_also_save else _WEIGHTS + _MODEL_FILES):
        raise CheckpointError(
            f"{given} holds part of a model ({', '.join(parts[:3])}), but no config.json. Copy the Hugging Face "
            "folder again, whole"
        )
    if is_also_save:
        return
    if others := _matching(load, _OTHER_FORMATS):
        raise CheckpointError(
            f"{given} holds {others[0]}, and no checkpoint or Hugging Face model; unpack or convert that file, or "
            f"drop {named('--load')} to start from random weights"
        )
    if load.is_dir() and (inner := _weights_below(load)):
        raise CheckpointError(f"{given} holds no checkpoint itself, but {inner} has weights; name that folder")
    if not load.exists() and (similar := _similar_folder_with_weights(load)):
        raise CheckpointError(
            f"{named('--load')} {str(load)!r} is not there, but {str(similar)!r} has weights; fix the path"
        )


def _similar_folder_with_weights(path: Path) -> Path | None:
    """A neighbour whose name differs only in letter case, spaces, hyphens or underscores."""
    siblings = (other for other in sorted(path.parent.glob("*")) if _normalised(other.name) == _normalised(path.name))
    return next(
        (
            similar
            for similar in siblings
            if _matching(similar, _CHECKPOINT_PARTS + _WEIGHTS) or _weights_below(similar)
        ),
        None,
    )


def _normalised(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _weights_below(root: Path) -> Path | None:
    level = [root]
    for _ in range(_DEPTH):
        below = (path for folder in level for path in sorted(folder.glob("[!.]*")) if path.is_dir())
        level = []
        for folder in list(below)[:_MOST_FOLDERS]:
            try:
                if directory.is_unfinished(folder):
                    continue
                if _matching(folder, _CHECKPOINT_PARTS + _WEIGHTS):
                    return folder.parent if _FINISHED_SAVE.fullmatch(folder.name) and folder.parent != root else folder
            except PermissionError:  # such as lost+found
                continue
            level.append(folder)
    return None
