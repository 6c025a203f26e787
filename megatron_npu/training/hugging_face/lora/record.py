"""What a checkpoint says of its adapters, and how their base is recognised."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.core.lora import LoraConfig
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.hugging_face.assets import is_hugging_face_folder

KEY = "lora"  # in a checkpoint's common state
_SAMPLED_TENSORS, _SAMPLED_VALUES = 32, 4096
_READS_BETWEEN_RELEASES = 1024  # each maps a few pages, and a large model has tens of thousands of matrices
_NUMBER = re.compile(r"\.\d+\b")
_NOT_WEIGHTS = ("optimizer.", "chained_")


def is_weight(key: str) -> bool:
    return not key.startswith(_NOT_WEIGHTS)


def weights_in(path: str | Path) -> Path | None:
    """The Hugging Face folder or the checkpoint that a path stands for, as --load reads it."""
    return Path(path) if is_hugging_face_folder(path) else folders.latest_checkpoint(path)


def _files_digest(files: WeightFiles) -> str:
    """The files' own digest samples few tensors, and may miss all that merging adapters or tuning an expert changed."""
    digest = hashlib.sha256(files.digest().encode())
    matrices = sorted((key, shape) for key, shape in files.shapes.items() if len(shape) > 1)
    for count, (key, shape) in enumerate(matrices, 1):
        first_rows = *[slice(None)] * (len(shape) - 2), slice(0, 1), slice(0, _SAMPLED_VALUES)  # of stacked experts too
        digest.update(files.read(key, first_rows).float().numpy().tobytes())
        if count % _READS_BETWEEN_RELEASES == 0:
            files.release()
    files.release()
    return digest.hexdigest()


def _checkpoint_digest(folder: Path) -> str:
    from megatron_npu.core.dist_checkpointing.loading import open_directory, open_reader  # slow to import

    opened = open_directory(folder)
    if isinstance(opened, directory.Directory) and not opened.is_upstream:  # its index has each chunk's checksum
        return hashlib.sha256(opened.read(directory.INDEX)).hexdigest()
    reader, digest = open_reader(opened), hashlib.sha256()
    keys = sorted(key for key, tensor in reader.tensors.items() if is_weight(key) and tensor.chunks)
    # Whole chunks are read, so few are. A stride alone may miss every layer's tensor of one kind.
    one_of_each_kind = {_NUMBER.sub("", key): key for key in keys}.values()
    for key in sorted({*keys[:: -(-len(keys) // _SAMPLED_TENSORS) or 1], *one_of_each_kind}):
        for _, chunk in reader.read([(key, min(reader.tensors[key].chunks)[0])]):
            digest.update(chunk.detach().flatten()[:_SAMPLED_VALUES].float().numpy().tobytes())
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Base:
    """Weights that a run needs again: a Hugging Face folder, or a checkpoint of ours or of Megatron's."""

    path: str
    digest: str  # checkpoints store it, so the way to compute it must never change

    @classmethod
    def of(cls, folder: Path, files: WeightFiles | None = None) -> "Base":
        """`files` are those of a Hugging Face folder, if they are open already."""
        files = files or (WeightFiles(folder) if is_hugging_face_folder(folder) else None)
        return cls(str(folder.resolve()), _files_digest(files) if files else _checkpoint_digest(folder))

    def found(self, place: str | None, checkpoint: Path) -> "Base":
        """Finds and checks the base at `place`, or else at its recorded path. `checkpoint` is named in errors."""
        if (folder := weights_in(place or self.path)) is None:
            raise CheckpointError(
                f"{checkpoint} holds only adapters, and their base is not at {place or self.path}; name its folder "
                f"with {named('--lora-base')}"
            )
        if (found := Base.of(folder)).digest != self.digest:
            raise CheckpointError(
                f"{checkpoint} holds adapters that were trained on other weights than those now in {folder}. Their "
                f"base was at {self.path}; name it with {named('--lora-base')}, or start a new {named('--save')} for "
                "another base"
            )
        return found


def changes(was: LoraConfig | None, now: LoraConfig | None) -> Iterator[str]:
    """Describes each change of the LoRA settings that a resumed run may not make."""
    targets = [" ".join(config.targets) if config else "not given" for config in (now, was)]
    pairs: dict[str, Sequence[Any]] = {"--lora-target-modules": targets}
    if was and now:
        pairs |= {"--lora-r": (now.lora_r, was.lora_r), "--lora-alpha": (now.lora_alpha, was.lora_alpha)}
    return (f"{named(flag)} is {new}, but was {old}" for flag, (new, old) in pairs.items() if new != old)


@dataclasses.dataclass(frozen=True)
class LoraRecord:
    config: LoraConfig
    base: Base | None  # None if the run began from random weights
    holds_base: bool

    @classmethod
    def of(cls, common: dict[str, Any]) -> "LoraRecord | None":
        """None if the checkpoint is not from a LoRA run of ours."""
        if not isinstance(stored := common.get(KEY), dict) or "holds_base" not in stored:
            return None
        config = LoraConfig(stored["target_modules"], stored["r"], stored["alpha"], stored["rank"])
        return cls(config, stored["base"] and Base(**stored["base"]), stored["holds_base"])

    def as_stored(self) -> dict[str, Any]:
        config, base = self.config, self.base and dataclasses.asdict(self.base)
        settings = {"target_modules": config.targets, "r": config.lora_r, "alpha": config.lora_alpha}
        return {KEY: {**settings, "rank": config.rank, "base": base, "holds_base": self.holds_base}}
