"""Reading a rank's part of each tensor from a Hugging Face folder, whose names and layout may not be the model's."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from megatron_npu.core.fsdp2.tensors import local, local_region
from megatron_npu.core.weight_files import WeightFiles, weight_paths
from megatron_npu.errors import CheckpointError

# What a file with one matrix per expert calls the parts of a stack: Qwen's names, then Mixtral's.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


class _NoWeights(CheckpointError, FileNotFoundError):
    """Callers of MindSpeed's engine catch FileNotFoundError."""


def _paths(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin*")):
        return weight_paths(folder)
    for pattern in ("*.safetensors", "*.bin", "*.pt"):
        if paths := sorted(folder.glob(pattern)):
            return paths
    raise _NoWeights(f"{folder} is not a folder with .safetensors, .bin or .pt files. Download the weights to it.")


@dataclasses.dataclass(frozen=True)
class _Piece:
    """A stored tensor, and where it starts in the model's. One expert's matrix lacks the first axis."""

    key: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class StoredWeights:
    def __init__(self, folder: Path, base_prefix: str) -> None:
        self.folder, self._prefix = folder, f"{base_prefix}."
        self._files = WeightFiles(folder, _paths(folder))
        self.unread = set(self._files.shapes)

    def spellings(self, name: str) -> Iterator[str]:
        """A base model's file lacks the prefix that a model with a head has, and Mixtral's blocks were renamed."""
        for spelling in (name, name.removeprefix(self._prefix), self._prefix + name):
            yield from (spelling, spelling.replace(".mlp.", ".block_sparse_moe."))

    def _pieces(self, name: str, shape: tuple[int, ...]) -> list[_Piece]:
        if name in self._files.shapes:
            return [_Piece(name, (0,) * len(shape), shape)]
        module, _, stack = name.rpartition(".")
        for parts in _EXPERT_PARTS.get(stack, ()) if len(shape) == 3 else ():
            rows = shape[1] // len(parts)
            pieces = [
                _Piece(f"{module}.{expert}.{part}.weight", (expert, index * rows, 0), (rows, shape[2]))
                for expert in range(shape[0])
                for index, part in enumerate(parts)
            ]
            if any(piece.key in self._files.shapes for piece in pieces):
                return pieces
        return []

    def _check(self, piece: _Piece, target: Tensor) -> None:
        if (stored := self._files.shapes.get(piece.key)) != piece.shape:
            found = "lacks it" if stored is None else f"has {list(stored)}"
            raise CheckpointError(
                f"the model needs {piece.key} of shape {list(piece.shape)}, and {self.folder} {found}. "
                "Build the model from the config.json of these weights."
            )
        if target.is_floating_point() and self._files.dtypes[piece.key] is None:
            raise CheckpointError(f"{piece.key} in {self.folder} is quantised. Use the model's bf16 or fp32 weights.")

    def fill(self, names: Sequence[str], target: Tensor) -> bool:
        """Read this rank's part of the tensor that has these names. False if the files do not have it."""
        candidates = (
            self._pieces(spelling, tuple(target.shape)) for name in names for spelling in self.spellings(name)
        )
        pieces, region, own = next(filter(None, candidates), []), local_region(target), local(target)
        for piece in pieces:
            self._check(piece, target)
            lacking = len(region) - len(piece.shape)
            ends = (start + size for start, size in zip(piece.offset, (1,) * lacking + piece.shape, strict=True))
            shared = [(max(r.start, a), min(r.stop, b)) for r, a, b in zip(region, piece.offset, ends, strict=True)]
            if all(start < stop for start, stop in shared):
                source = _shifted(shared, piece.offset)[lacking:]
                own[_shifted(shared, [r.start for r in region])].copy_(self._files.read(piece.key, source))
        self.unread -= {piece.key for piece in pieces}
        self._files.release()
        return bool(pieces)


def _shifted(spans: Sequence[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - zero, stop - zero) for (start, stop), zero in zip(spans, origin, strict=True))
