"""One of our checkpoints, read a tensor at a time by one process, with no collective."""

import argparse
import functools
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import directory, nesting, ranks
from megatron_npu.core.dist_checkpointing.boxes import boxes_of, find_miscovered
from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.training.hugging_face.loading import shards_of
from megatron_npu.training.hugging_face.lora.base_weights import BaseWeights
from megatron_npu.training.hugging_face.lora.record import LoraRecord
from megatron_npu.training.hugging_face.lora.sources import adapters_under

if TYPE_CHECKING:
    from megatron_npu.core.dist_checkpointing.storage import Reader, StoredTensor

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
    """The weights of a LoRA run have its adapters merged in. `lora_base` says where their base is, if it has moved."""

    def __init__(self, folder: Path, ema: bool = False, lora_base: str | None = None) -> None:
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
        self._stored = {key: each for key, each in self._reader.tensors.items() if not key.startswith("optimizer.")}
        self.lora, self._lora_base = LoraRecord.of(common), lora_base
        self.adapters = adapters_under(self._stored, self._read_stored, self.lora.config.scale) if self.lora else {}
        if ema and not any(key.startswith(EMA_PREFIX) for key in self._reader.tensors):
            raise CheckpointError(
                f"{folder} holds no EMA weights. Drop --ema, or train with --optimizer-selection fused_ema_adamw "
                "and save the optimizer."
            )

    @functools.cached_property
    def _base(self) -> BaseWeights | None:
        if self.lora is None or self.lora.base is None or self.lora.holds_base:
            return None
        with ranks.reporting(f"read the base of {self.folder}"):
            return BaseWeights(Path(self.lora.base.found(self._lora_base, self.folder).path), self.args)

    @functools.cached_property
    def weights(self) -> dict[str, "StoredTensor"]:
        from megatron_npu.core.dist_checkpointing.storage import StoredTensor  # slow to import

        if (base := self._base) is not None:
            return {key: StoredTensor(shape, base.dtypes[key], []) for key, shape in base.shapes.items()}
        return {key: each for key, each in self._stored.items() if not (self.lora and is_factor(key))}

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest weight, since routers and buffers may be kept in float32."""
        return max(self.weights.values(), key=lambda weight: math.prod(weight.shape)).dtype

    def name_of(self, key: str) -> str:
        """Where a weight is stored. Buffers and frozen weights have no average, and come as they are."""
        return self.prefix + key if self.prefix + key in self._reader.tensors else key

    def read(self, key: str) -> Tensor:
        """A whole weight, in its own dtype."""
        weight = self._read_stored(key) if self._base is None else self._base.read(key)
        factors = self.adapters.get(key.removesuffix(".weight"))
        return weight if factors is None else factors().add_to_(weight)

    def load_into(self, state: dict[str, Any]) -> None:
        """Fill the sharded state dict of a whole model without adapters, whose parameters its entries view."""
        weights = [leaf for leaf in nesting.leaves(state) if isinstance(leaf, ShardedTensor | ShardedTensorFactory)]
        if self.lora is None:
            for leaf in weights:
                leaf.key = self.name_of(leaf.key)
            dist_checkpointing.load({"model": state}, self.folder)
            return
        for leaf in weights:
            whole = self.read(leaf.key)
            for box in (box for shard in shards_of(leaf) for box in boxes_of(shard)):
                box.data.copy_(whole[tuple(slice(a, a + n) for a, n in zip(box.offset, box.data.shape, strict=True))])

    def _read_stored(self, key: str) -> Tensor:
        name, weight = self.name_of(key), self._stored[key]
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
