"""Reported losses stay on the device, as (total, count) pairs, until a line is printed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group

LossTotals = dict[str, Tensor]


def _as_pair(value: Any) -> Tensor:
    parts = value if isinstance(value, tuple | list) else [value]
    pair = torch.cat([device.to_device(torch.as_tensor(part)).detach().float().reshape(-1) for part in parts])
    return pair if len(pair) == 2 else torch.cat([pair, torch.ones_like(pair)])


def sum_reports(reports: Iterable[dict[str, Any]]) -> LossTotals:
    """Add up what a loss function reported for each micro-batch: a number, or a total and its count."""
    totals: LossTotals = {}
    for report in reports:
        for name, value in report.items():
            totals[name] = _as_pair(value) + totals.get(name, 0)
    return totals


def mean_losses(steps: Sequence[LossTotals], by_count: bool = False, group: Group | None = None) -> dict[str, float]:
    """The last stage's means over data-parallel ranks and steps. Steps are weighted equally, or `by_count`."""
    names = list(dict.fromkeys(name for step in steps for name in step))
    if not names:
        return {}
    absent = torch.zeros(2, device=device.current_device())
    pairs = torch.stack([torch.stack([step.get(name, absent) for step in steps]) for name in names])
    collectives.all_reduce(pairs, group or parallel_state.get_group("dp-cp"), what="the logged losses").wait()
    totals, counts = (pairs.sum(1, keepdim=True) if by_count else pairs).unbind(-1)
    means = torch.where(counts > 0, totals / counts, 0).sum(1) / (counts > 0).sum(1).clamp(min=1)
    return dict(zip(names, means.tolist(), strict=True))
