"""From a checkpoint to a Hugging Face folder, in one process and one layer at a time."""

import copy
import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import directory, ranks
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.fsdp2.checkpoints import distinct_tensors
from megatron_npu.training.fsdp2.model import Pretrained
from megatron_npu.training.hugging_face.assets import GENERATION_CONFIG
from megatron_npu.training.hugging_face.exporting import published
from megatron_npu.training.hugging_face.stored import read_whole
from megatron_npu.training.hugging_face.weight_files import write_weights
from megatron_npu.training.utils import print_rank_0

_SOURCE = "exported_from.txt"


def _as_saved(model: Any, read: Callable[[str], Tensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the layout of transformers' own files, which hold one matrix for each expert."""
    from transformers.core_model_loading import revert_weight_conversion

    parameters = dict(model.named_parameters())
    for _, names in itertools.groupby(distinct_tensors(model), lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = {name: read(name).to(dtype) if name in parameters else read(name) for name in names}
        yield from revert_weight_conversion(model, layer).items()


def _identity(checkpoint: Path) -> str:
    """A run that goes back saves other weights under the same name."""
    return f"{checkpoint.name}, saved at {(checkpoint / directory.MARKER).stat().st_mtime_ns}\n"


def is_exported(checkpoint: Path, folder: Path) -> bool:
    return (folder / _SOURCE).is_file() and (folder / _SOURCE).read_text() == _identity(checkpoint)


def export(checkpoint: Path, folder: Path, pretrained: Pretrained, tokenizer: Any, dtype: torch.dtype) -> None:
    """`folder` appears only when it is complete. What was there is set aside."""
    from megatron_npu.core.dist_checkpointing.storage import Reader  # slow to import

    with ranks.reporting(f"export {checkpoint} to {folder}"):
        model, reader = pretrained.on_meta(), Reader(directory.Directory.open(checkpoint))
        shapes = _as_saved(model, distinct_tensors(model).__getitem__, dtype)
        contents = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in shapes}
        values = (tensor for _, tensor in _as_saved(model, lambda name: read_whole(reader, name, checkpoint), dtype))
        config = copy.deepcopy(pretrained.config)
        config.dtype, config.architectures = dtype, [type(model).__name__]
        new = folder.with_name(f".{folder.name}.new")
        shutil.rmtree(new, ignore_errors=True)
        with published(new) as draft:
            write_weights(draft, contents, values)
            config.save_pretrained(draft)
            if tokenizer is not None:
                tokenizer.save_pretrained(draft)
            for pattern in (GENERATION_CONFIG, *(["*.py"] if getattr(config, "auto_map", None) else [])):
                for path in pretrained.folder.glob(pattern):
                    shutil.copyfile(path, draft / path.name)
            (draft / _SOURCE).write_text(_identity(checkpoint))
        if folder.exists():
            print_rank_0(f"kept the earlier export as {folders.set_aside(folder)}; delete it when it is not needed")
        new.rename(folder)
