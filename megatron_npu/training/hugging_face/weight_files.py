"""The weight files of a Hugging Face folder, written a piece at a time."""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.weight_files import DTYPE_CODES, SAFETENSORS, WeightFiles
from megatron_npu.training.hugging_face.tensors import Shape

__all__ = ["SHARD_BYTES", "WeightFiles", "write_weights"]

SHARD_BYTES = 5 * 10**9


def write_weights(folder: Path, contents: Mapping[str, tuple[Shape, torch.dtype]], values: Iterator[Tensor]) -> None:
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
