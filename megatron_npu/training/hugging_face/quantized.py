"""Folders in DeepSeek's FP8 format, read as if they were in bfloat16."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_npu.core.weight_files import WeightFiles
from megatron_npu.errors import CheckpointError

_SCALES = "_scale_inv"


class BlockScaledFiles(WeightFiles):
    """Beside an FP8 `weight` stands `weight_scale_inv`, with the multiplier of each `block` of it."""

    def __init__(self, folder: Path, block: tuple[int, int]) -> None:
        super().__init__(folder)
        self.block = block
        self._scaled = {name for name, dtype in self.dtypes.items() if dtype is None and name + _SCALES in self.shapes}
        for name in sorted(self._scaled):
            blocks = tuple(-(-size // step) for size, step in zip(self.shapes[name][-2:], block, strict=False))
            if (
                len(self.shapes[name]) != 2
                or self.shapes.pop(name + _SCALES) != blocks
                or not self.dtypes[name + _SCALES]
            ):
                raise CheckpointError(
                    f"{name}{_SCALES} in {folder} is not one float for each block of {list(block)} of a matrix. "
                    "Load a model in bf16, fp16 or fp32."
                )
            self.dtypes[name] = torch.bfloat16

    def read(self, name: str, region: tuple[slice, ...] = ()) -> Tensor:
        values = super().read(name, region)
        if name not in self._scaled:
            return values
        if not values.is_floating_point():
            raise CheckpointError(f"{name} is in {values.dtype}, not in FP8. Load a model in bf16, fp16 or fp32.")
        scales = super().read(name + _SCALES, (slice(None),)).float()
        rows, columns = (
            torch.arange(size)[part] // step
            for size, part, step in zip(self.shapes[name], region or (slice(None),) * 2, self.block, strict=True)
        )
        return values.float() * scales[rows][:, columns]
