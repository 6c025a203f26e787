"""One of our checkpoints, read a tensor at a time by one process, with no collective."""

import argparse
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.core.dist_checkpointing.boxes import find_miscovered
from megatron_npu.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from megatron_npu.core.dist_checkpointing.storage import Reader

EMA_PREFIX = "optimizer.state.ema_params."


def read_common(checkpoint: Path) -> dict[str, Any]:
    """The common state of a checkpoint of `pretrain`. Empty for one of Megatron's own."""
    if directory.holds_rank_files(checkpoint) or (opened := directory.Directory.open(checkpoint)).is_upstream:
        return {}
    if "fsdp2_format" in (common := opened.read_common()):
        raise ConfigError(
            f"{checkpoint} is a checkpoint of `megatron-npu fsdp2`. Run `megatron-npu convert --load-dir "
            f"{shlex.quote(str(checkpoint))} --save-dir NEW --to hf`, and use NEW."
        )
    return common


class StoredModel:
    def __init__(self, folder: Path, ema: bool = False) -> None:
        from megatron_npu.core.dist_checkpointing.storage import Reader  # slow to import

        self.folder, self.prefix = folder, EMA_PREFIX if ema else ""
        common = read_common(folder)
        if not isinstance(common.get("args"), argparse.Namespace):
            raise CheckpointError(
                f"{folder} does not hold the flags of a megatron_npu run. Run `pretrain` with its model flags and "
                f"`--train-iters 0 --load {folder} --save NEW`, and use NEW."
            )
        self.args: argparse.Namespace = common["args"]
        self.files: dict[str, bytes] = common.get("hugging_face_files") or {}
        self.is_from_run = "progress" in common  # and not a conversion, whose tensors are the original ones
        self._reader = Reader(directory.Directory.open(folder))
        self.weights = {key: each for key, each in self._reader.tensors.items() if not key.startswith("optimizer.")}
        if ema and not any(key.startswith(EMA_PREFIX) for key in self._reader.tensors):
            raise CheckpointError(
                f"{folder} holds no EMA weights. Drop --ema, or train with --optimizer-selection fused_ema_adamw "
                "and save the optimizer."
            )

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest weight, since routers and buffers may be kept in float32."""
        return max(self.weights.values(), key=lambda weight: math.prod(weight.shape)).dtype

    def name_of(self, key: str) -> str:
        """Where a weight is stored. Buffers and frozen weights have no average, and come as they are."""
        return self.prefix + key if self.prefix + key in self._reader.tensors else key

    def read(self, key: str) -> Tensor:
        """A whole weight, in its own dtype."""
        name, weight = self.name_of(key), self.weights[key]
        if self._reader.tensors[name].shape != weight.shape:
            raise directory.damaged(self.folder / directory.INDEX, f"'{name}' is not of its weight's shape")
        return read_whole(self._reader, name, self.folder).to(weight.dtype)


def read_whole(reader: "Reader", name: str, folder: Path) -> Tensor:
    """A stored tensor, in its stored dtype."""
    shape, dtype, chunks = reader.tensors[name]
    if find_miscovered(((0,) * len(shape), shape), chunks):
        raise directory.damaged(folder / directory.INDEX, f"its chunks do not make up '{name}'")
    whole, sizes = torch.empty(shape, dtype=dtype), dict(chunks)
    for (_, offset), chunk in reader.read((name, offset) for offset in sizes):
        assert offset is not None
        whole[tuple(slice(start, start + n) for start, n in zip(offset, sizes[offset], strict=True))] = chunk
    return whole
