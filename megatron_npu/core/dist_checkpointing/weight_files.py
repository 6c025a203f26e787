"""The weight files of a Hugging Face folder, read a piece at a time. Both engines use this reader."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors import safe_open
from torch import Tensor

from megatron_npu.core.dist_checkpointing import mxfp4, pickles
from megatron_npu.errors import CheckpointError
from megatron_npu.installation import require_version

SAFETENSORS, _PICKLE, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
TRAINABLE = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
DTYPE_CODES = {
    **TRAINABLE,
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.bool: "BOOL", torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
DTYPE_OF_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
_SCALES = "_scale_inv"
_SAMPLED_TENSORS, _SAMPLED_VALUES = 256, 256


def _unusable(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} cannot be used: {cause}. Download or copy it again.")


def broken_tie(folder: Path, copy: str, original: str) -> CheckpointError:
    return CheckpointError(
        f"{copy} in {folder} differs from {original}, yet config.json ties them. "
        "Set tie_word_embeddings to false there."
    )


def _config_value(folder: Path, key: str) -> Any:
    try:
        return json.loads((folder / "config.json").read_bytes()).get(key)
    except (OSError, ValueError, AttributeError, RecursionError):  # whoever needs the config reports it
        return None


def fp8_block(quantization_config: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if this is DeepSeek's FP8 format."""
    match quantization_config:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    return None


def is_dequantised_on_reading(quantization_config: Any) -> bool:
    return bool(fp8_block(quantization_config)) or mxfp4.is_mxfp4(quantization_config)


def _named_in_config(folder: Path) -> list[str]:
    name = _config_value(folder, "transformers_weights")
    if name and not (isinstance(name, str) and Path(name).name == name and (folder / name).is_file()):
        raise CheckpointError(
            f"config.json has transformers_weights {name!r:.80}, which is no file in {folder}. Correct or remove it."
        )
    return [name] if name else []


def _shards_of(index: Path) -> list[Path]:
    try:
        return [index.parent / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _unusable(index, f"it is not an index of shards ({error!r})") from error


def find_weight_paths(folder: Path) -> list[Path]:
    """The files that `from_pretrained` reads. If there are none, shards that have lost their index."""
    if (folder / "adapter_config.json").is_file() and any(folder.glob("adapter_model.*")):
        raise CheckpointError(
            f"{folder} holds a PEFT adapter, which would not be applied. Merge it into the weights with peft, or move "
            "adapter_config.json away to use the weights without it."
        )
    for name in (*_named_in_config(folder), SAFETENSORS, SAFETENSORS + _INDEX, _PICKLE, _PICKLE + _INDEX):
        if (path := folder / name).is_file():
            return _shards_of(path) if name.endswith(_INDEX) else [path]
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def weight_paths(folder: Path) -> list[Path]:
    if paths := find_weight_paths(folder):
        return paths
    raise CheckpointError(f"{folder} has no {SAFETENSORS}, no {_PICKLE} and no shards of either. Download the weights.")


class WeightFiles:
    """The files are mapped, so only the regions that are asked for are read.

    A matrix in DeepSeek's FP8 format, with a `_scale_inv` tensor of one multiplier for each block, counts as one tensor
    in bfloat16, and is dequantised as it is read. So are the `_blocks` and `_scales` of MXFP4.
    """

    def __init__(self, folder: Path, paths: Sequence[Path] | None = None) -> None:
        self.folder = folder
        self.codes: dict[str, str] = {}  # each type, as safetensors names it
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        self._mapped: dict[Path, Any] = {}
        self._read_whole: dict[Path, dict[str, Tensor]] = {}
        for path in paths or weight_paths(folder):
            for name, shape, code in self._contents(path):
                if self._paths.setdefault(name, path) != path:
                    raise CheckpointError(f"{name} is in both {self._paths[name]} and {path}. Remove the stale file.")
                self._stored_shapes[name], self.codes[name] = tuple(shape), code
            self.release()
        self.shapes = dict(self._stored_shapes)
        quantization = _config_value(folder, "quantization_config")
        self._block = fp8_block(quantization) or ()
        in_fp8 = (name for name, code in self.codes.items() if self._block and code.startswith("F8"))
        self.dequantised = {name for name in in_fp8 if name + _SCALES in self.shapes}
        for name in sorted(self.dequantised):
            blocks = tuple(-(-size // step) for size, step in zip(self.shapes[name], self._block, strict=False))
            is_float = self.codes[name + _SCALES] in TRAINABLE.values()
            if len(self.shapes[name]) != 2 or self.shapes.pop(name + _SCALES) != blocks or not is_float:
                raise CheckpointError(
                    f"{name}{_SCALES} in {folder} is not one float for each block of {list(self._block)} of a matrix. "
                    "Load a model in bf16, fp16 or fp32."
                )
            self.codes[name] = "BF16"
        in_blocks = (name for name in self._stored_shapes if name.endswith(mxfp4.BLOCKS))
        for name in in_blocks if mxfp4.is_mxfp4(quantization) else ():
            self._join_mxfp4(name.removesuffix(mxfp4.BLOCKS))

    def _join_mxfp4(self, name: str) -> None:
        blocks, scales = name + mxfp4.BLOCKS, name + mxfp4.SCALES
        if name in self.shapes:
            raise CheckpointError(f"{self.folder} has both {name} and {blocks}. Remove the stale file.")
        shape = mxfp4.decoded_shape(self.shapes.pop(blocks), self.shapes.pop(scales, None))
        if shape is None or not self.codes[blocks] == self.codes[scales] == "U8":
            raise CheckpointError(
                f"{blocks} and {scales} in {self.folder} are not MXFP4's bytes, with one scale for each block of 16. "
                "Download the model again."
            )
        self.shapes[name], self.codes[name] = shape, "BF16"
        self.dequantised.add(name)

    def require_trainable(self, names: Iterable[str]) -> None:
        if found := next((name for name in names if self.codes[name] not in TRAINABLE.values()), None):
            raise CheckpointError(f"{found} in {self.folder} is quantised. Load a model in bf16, fp16 or fp32.")

    def read(self, name: str, region: tuple[slice, ...] = (), dequantise_to: torch.dtype = torch.bfloat16) -> Tensor:
        """Without a region, the whole tensor."""
        if name in self.dequantised and name not in self._paths:
            shape = self.shapes[name]
            return mxfp4.read_region(lambda end, part: self.read(name + end, part), shape, region, dequantise_to)
        if isinstance(file := self._open(self._paths[name]), dict):
            values = file[name][region]
        else:
            values = file.get_slice(name)[region] if region else file.get_tensor(name)
        if name not in self.dequantised:
            return values
        rows, columns = (
            torch.arange(size, device=values.device)[part] // step
            for size, part, step in zip(self.shapes[name], region or (slice(None),) * 2, self._block, strict=True)
        )
        return (values.float() * self.read(name + _SCALES).float()[rows][:, columns]).to(dequantise_to)

    def digest(self) -> str:
        """Of a sample of the values, rounded to bf16, so that a copy in other shards or in that type has the same.

        Checkpoints store it, so the sample must never change.
        """
        floats = {key for key, code in self.codes.items() if code in TRAINABLE.values()} - self.dequantised
        keys, shapes, digest = sorted(floats), self._stored_shapes, hashlib.sha256()
        for key in keys[:: -(-len(keys) // _SAMPLED_TENSORS) or 1]:
            middle = [slice(size // 2, size // 2 + 1) for size in shapes[key][:-1]]
            values = self.read(key, (*middle, slice(0, _SAMPLED_VALUES))[: len(shapes[key])])
            digest.update(values.bfloat16().float().numpy().tobytes())
        self.release()
        return digest.hexdigest()

    def release(self) -> None:
        """Unmap the files, whose pages count as this process's memory once they have been read."""
        self._mapped.clear()

    def _contents(self, path: Path) -> Iterator[tuple[str, Any, str]]:
        if isinstance(file := self._open(path), dict):
            yield from ((name, t.shape, DTYPE_CODES.get(t.dtype, str(t.dtype))) for name, t in file.items())
        else:
            for name in file.offset_keys():
                yield name, file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()

    def _open(self, path: Path) -> Any:
        if path not in self._mapped:
            if path.suffix == ".safetensors":
                require_version(safetensors, f"reading {path}")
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
