"""The weight files of a Hugging Face folder, read a piece at a time."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatron_npu.core.dist_checkpointing import pickles
from megatron_npu.errors import CheckpointError

SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
DTYPE_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def _unusable(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} cannot be used: {cause}. Download or copy it again.")


def weight_paths(folder: Path) -> list[Path]:
    for name in (SAFETENSORS, _PICKLE):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise _unusable(index, f"it is not an index of shards ({error!r})") from error
        if shards := sorted(folder.glob(name.replace(".", "*."))):
            return shards
    raise CheckpointError(f"{folder} has no {SAFETENSORS}, no {_PICKLE} and no shards of either. Download the weights.")


class WeightFiles:
    """The files are mapped, so only the regions that are asked for are read."""

    def __init__(self, folder: Path, paths: Sequence[Path] | None = None) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}  # None for a type that we do not train in
        self._paths: dict[str, Path] = {}
        self._mapped: dict[Path, Any] = {}
        self._read_whole: dict[Path, dict[str, Tensor]] = {}
        for path in paths or weight_paths(folder):
            for name, shape, dtype in self._contents(path):
                if self._paths.setdefault(name, path) != path:
                    raise CheckpointError(f"{name} is in both {self._paths[name]} and {path}. Remove the stale file.")
                self.shapes[name], self.dtypes[name] = tuple(shape), dtype
            self.release()

    def read(self, name: str, region: tuple[slice, ...]) -> Tensor:
        file = self._open(self._paths[name])
        return (file[name] if isinstance(file, dict) else file.get_slice(name))[region]

    def release(self) -> None:
        """Unmap the files, whose pages count as this process's memory once they have been read."""
        self._mapped.clear()

    def _contents(self, path: Path) -> Iterator[tuple[str, Any, torch.dtype | None]]:
        if isinstance(file := self._open(path), dict):
            yield from ((name, t.shape, t.dtype if t.dtype in DTYPE_CODES else None) for name, t in file.items())
        else:
            for name in file.offset_keys():
                yield name, file.get_slice(name).get_shape(), _DTYPES.get(file.get_slice(name).get_dtype())

    def _open(self, path: Path) -> Any:
        if path not in self._mapped:
            try:
                self._mapped[path] = safe_open(path, "pt") if path.suffix == ".safetensors" else self._unpickle(path)
            except Exception as error:  # a damaged file can raise almost anything
                raise _unusable(path, pickles.explain(error)) from error
        return self._mapped[path]

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if path in self._read_whole:
            return self._read_whole[path]
        can_map = zipfile.is_zipfile(path)  # the format before torch 1.6 cannot be mapped
        tensors = pickles.loads(path, mapped=can_map)
        if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
            raise ValueError("it is not a dictionary of tensors")
        return tensors if can_map else self._read_whole.setdefault(path, tensors)
