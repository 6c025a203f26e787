"""How much work a micro-batch is, so that a rank with longer records is not taken for a slow one."""

from typing import Any

import numpy as np
import torch

from megatron_npu.core.runtime import phases

# The cost of a pass is some mixture of these measures. The last two overstate the cost of attention and of the loss,
# so that they are upper bounds for any real model.
BATCH_WORK = ("positions", "positions and attention", "positions and targets")
_PAIRS_PER_POSITION, _POSITIONS_PER_TARGET = 1024, 4


def _on_host(batch: Any, name: str) -> np.ndarray | None:
    """The [rows, s] tensor of that name, if the batch has one. A float tensor becomes a boolean mask."""
    part = batch.get(name) if isinstance(batch, dict) else None
    if not (isinstance(part, torch.Tensor) and part.is_cpu and part.ndim == 2):
        return None
    with torch._C.DisableTorchFunction():  # a host tensor, so this must not be counted as a host sync
        return (part != 0 if part.is_floating_point() else part).numpy()


def count_batch(batch: Any, eod: int | None = None) -> None:
    """Attention stays within a task's records, or within documents that end with `eod`."""
    if not phases.is_recording() or (tokens := _on_host(batch, "tokens")) is None:
        return
    is_last = np.zeros(tokens.shape, dtype=bool) if eod is None else tokens == eod
    if (segments := _on_host(batch, "segment_ids")) is not None:
        is_last = np.diff(segments, append=0) != 0
    is_last[:, -1:] = True
    pairs = np.square(np.diff(np.flatnonzero(is_last), prepend=-1)).sum()
    # Only a task's loss leaves out the positions that are not targets.
    mask = None if segments is None else _on_host(batch, "loss_mask")
    targets = tokens.size if mask is None else np.count_nonzero(mask)
    extras = 0, pairs / _PAIRS_PER_POSITION, targets * _POSITIONS_PER_TARGET
    for name, extra in zip(BATCH_WORK, extras, strict=True):
        phases.count(name, float(tokens.size + extra))
