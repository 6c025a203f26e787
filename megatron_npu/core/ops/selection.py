"""Selects rows of a tensor, and scatters them back among zeros. The mask is on the host, so there is no host sync."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device


class Selection:
    """The rows where the flat mask `is_taken` holds, followed by rows of zeros up to `size`, if that is given."""

    def __init__(self, is_taken: np.ndarray, place: torch.device, size: int | None = None) -> None:
        rows = np.flatnonzero(is_taken)
        self.count, self.size = len(rows), len(rows) if size is None else size
        sources = np.concatenate([np.pad(rows, (0, self.size - self.count)), (is_taken.cumsum() - 1) * is_taken])
        on_device = device.to_device(torch.from_numpy(sources.astype(np.int32)), place)
        self._rows, self._places = on_device[: self.size], on_device[self.size :]
        self._is_left_out = device.to_device(torch.from_numpy(~is_taken), place)

    def take(self, whole: Tensor) -> Tensor:
        """[all rows, ...] -> [size, ...]"""
        return _Move.apply(whole, self, True)

    def put_back(self, taken: Tensor) -> Tensor:
        """[size, ...] -> [all rows, ...]"""
        return _Move.apply(taken, self, False)

    def _taken(self, whole: Tensor) -> Tensor:
        taken = whole.index_select(0, self._rows)
        if self.size > self.count:
            taken[self.count :].zero_()
        return taken

    def _whole(self, taken: Tensor) -> Tensor:
        if self.count == 0:
            return taken.new_zeros(len(self._places), *taken.shape[1:])
        return taken.index_select(0, self._places).masked_fill_(self._is_left_out.view(-1, *[1] * (taken.dim() - 1)), 0)


class _Move(torch.autograd.Function):
    """`take` and `put_back` are each other's gradient. Both are gathers, which avoids autograd's atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, selection: Selection, is_taking: bool) -> Tensor:
        ctx.reverse = selection, not is_taking
        return selection._taken(x) if is_taking else selection._whole(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.reverse), None, None
