"""A model that began as a Hugging Face one keeps its flags in our checkpoints, so that users never type them."""

import argparse
from pathlib import Path
from typing import Any

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.hugging_face.assets import restore_tokenizer
from megatron_npu.training.hugging_face.config import restore_model_flags
from megatron_npu.training.hugging_face.stored import read_common


def apply_stored_flags(args: argparse.Namespace, given: set[str]) -> None:
    """Fill the options that `given` does not name from the checkpoint that the run will load. Not collective."""
    try:
        with ranks.reporting("read the checkpoint"):
            common = _own_common(args)
    except CheckpointError:
        if args.num_layers:  # the run gets as far as loading, which tells every rank
            return
        raise
    if getattr(stored := common.get("args"), "hugging_face_options", None):
        assert stored is not None
        restore_model_flags(args, stored, given)
        restore_tokenizer(args, common.get("hugging_face_files") or {})


def _own_common(args: argparse.Namespace) -> dict[str, Any]:
    folder = _checkpoint_in(args.save, args.ckpt_step) or _checkpoint_in(args.load, args.ckpt_step)
    return {} if folder is None else read_common(folder)


def _checkpoint_in(root: str | None, step: int | None) -> Path | None:
    if root and step is not None and (chosen := folders.checkpoint_folder(root, step)).is_dir():
        return chosen
    return folders.latest_checkpoint(root)
