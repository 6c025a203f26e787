"""The figures of the steps since the last log line. A checkpoint keeps them, so that a resumed run logs the same."""

import dataclasses
from typing import Any

import numpy as np

from megatron_npu.core.transformer.moe.metrics import MoEMetrics, load_by_rank


@dataclasses.dataclass
class Interval:
    skipped: int = 0
    not_finite: int = 0
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # each one's sum, and its steps
    load: Any = None  # [MoE layers, experts]: rows computed
    chosen: float = 0  # rows, before any were dropped

    def add(self, means: dict[str, float], steps: int, moe: MoEMetrics | None) -> None:
        for name, mean in means.items():
            total, count = self.losses.get(name, (0, 0))
            self.losses[name] = [total + mean * steps, count + steps]
        if moe is not None:
            self.load = moe.load if self.load is None else moe.load + np.asarray(self.load)
            self.chosen += float(moe.load.sum()) / (1 - moe.dropped_share) if moe.dropped_share < 1 else 0

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.losses.items()}

    def whole(self, last: MoEMetrics) -> MoEMetrics:
        """The experts' metrics over the whole interval. `last` covers only the steps that were fetched last."""
        rank_load = load_by_rank(self.load, last.rank_load.shape[1], last.zero_experts)
        dropped = 1 - float(self.load.sum()) / self.chosen if self.chosen else 1.0
        return dataclasses.replace(last, load=self.load, rank_load=rank_load, dropped_share=max(dropped, 0))

    def state(self) -> dict[str, Any]:
        return vars(self) | {"load": None if self.load is None else np.asarray(self.load).tolist()}
