"""Reading a rank's part of each tensor from a Hugging Face folder, whose names and layout may not be the model's."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles, broken_tie, find_weight_paths
from megatron_npu.core.fsdp2.stored_layout import Conversion, StoredLayout
from megatron_npu.core.fsdp2.tensors import Region, local, local_region
from megatron_npu.errors import CheckpointError


class _NoWeights(CheckpointError, FileNotFoundError):
    """Callers of MindSpeed's engine catch FileNotFoundError."""


def _paths(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if paths := find_weight_paths(folder):
        return paths
    for pattern in ("*.safetensors", "*.bin", "*.pt"):
        if paths := sorted(folder.glob(pattern)):
            return paths
    raise _NoWeights(f"{folder} is not a folder with .safetensors, .bin or .pt files. Download the weights to it.")


class StoredWeights:
    """Build it before the model is sharded, since it needs the whole shapes."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self.folder, self.files = folder, WeightFiles(folder, _paths(folder))
        self.layout = StoredLayout(model, self.files.shapes, folder)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in self.layout.sources and parameter.is_floating_point():
                self.files.require_trainable(self.layout.keys(name))

    def fill(self, names: Sequence[str], target: Tensor) -> bool:
        """Read this rank's part of the tensor that has these names. False if the files do not have it."""
        if not (found := [name for name in names if name in self.layout.sources]):
            return False
        region, own = local_region(target), local(target)
        self._read(found[0], region, own)
        for name in found[1:]:
            if not torch.equal(own, self._read(name, region, torch.empty_like(own))):
                raise broken_tie(self.folder, *(self.layout.keys(each)[0] for each in (name, found[0])))
        return True

    def _read(self, name: str, region: Region, own: Tensor) -> Tensor:
        source = self.layout.sources[name]
        if isinstance(source, Conversion):
            own.copy_(source.apply(lambda key: self.files.read(key, (), own.dtype).to(own.dtype))[name][region])
        for piece in source if isinstance(source, list) else ():
            shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(region, piece.region, strict=True)]
            if all(start < stop for start, stop in shared):
                stored = _shifted(shared, piece.offset)[len(region) - len(piece.shape) :]
                own[_shifted(shared, [r.start for r in region])].copy_(self.files.read(piece.key, stored, own.dtype))
        self.files.release()
        return own


def _shifted(spans: Sequence[tuple[int, int]], origin: Sequence[int]) -> Region:
    return tuple(slice(start - zero, stop - zero) for (start, stop), zero in zip(spans, origin, strict=True))
