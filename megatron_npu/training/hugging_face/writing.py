"""Writes a Hugging Face folder, a tensor at a time. The exports of both engines end here."""

import contextlib
import json
import math
import os
import shutil
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.core.dist_checkpointing.weight_files import DTYPE_CODES, SAFETENSORS
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.tensors import Shape

Contents = Mapping[str, tuple[Shape, torch.dtype]]
SHARD_BYTES = 5 * 10**9


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """A folder to write into, which becomes `folder` once it is complete."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists and is not an empty folder. Export to another one, or delete it first.")
    draft = folder.with_name(f".{folder.name}.unfinished")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        directory.sync_folder(draft)
        draft.replace(folder)
        directory.sync_folder(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_folder(
    folder: Path,
    contents: Contents,
    values: Iterator[Tensor],
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    notes: Mapping[str, str] | None = None,
) -> None:
    """`files` are the tokenizer's and the like, and `notes` our own. The folder appears only when it is complete."""
    with drafted(folder) as draft:
        _write_weights(draft, contents, values)
        # The weights are plain and in the usual files, whatever the original's were.
        outdated = ("quantization_config", "transformers_weights")
        config = {key: value for key, value in config.items() if not (value and key in outdated)}
        assets.write_assets(assets.with_json(files, assets.CONFIG, config), draft)
        for name, text in (notes or {}).items():
            (draft / name).write_text(text)


def _write_weights(folder: Path, contents: Contents, values: Iterator[Tensor]) -> None:
    """`values` gives the tensors in the order of `contents`. safetensors' own writer needs a whole file in memory."""
    headers: list[dict[str, Any]] = [{}]
    end = total = 0
    for name, (shape, dtype) in contents.items():
        size = math.prod(shape) * dtype.itemsize
        if end and (end + size > SHARD_BYTES or end % dtype.itemsize):
            headers.append({})
            end = 0
        headers[-1][name] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [end, end + size]}
        end, total = end + size, total + size
    weight_map = {}
    for number, header in enumerate(headers, 1):
        shard = SAFETENSORS if len(headers) == 1 else f"model-{number:05d}-of-{len(headers):05d}.safetensors"
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / shard).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in header:
                file.write(next(values).contiguous().flatten().view(torch.uint8).numpy().data)
                weight_map[name] = shard
    if len(headers) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{SAFETENSORS}.index.json").write_text(json.dumps(index, indent=2) + "\n")
