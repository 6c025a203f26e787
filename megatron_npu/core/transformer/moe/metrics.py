"""Expert health. Routers keep totals on the device; they are fetched together when something is logged."""

import dataclasses
import weakref
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.moe.losses import LossPart
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.core.transformer.shortcut_options import router_width
from megatron_npu.core.transformer.transformer_config import TransformerConfig

LOSSES = ("load_balancing_loss", "z_loss")
_PASSES_PER_SUM = 64
# For Megatron's `track_moe_metrics`, which is given no model.
tallies_in_use: "weakref.WeakSet[RouterTally]" = weakref.WeakSet()


class RouterTally:
    """A router's running totals of losses and counts. `add` launches kernels only once in `_PASSES_PER_SUM` calls."""

    def __init__(self) -> None:
        self.layer_number: int | None = None
        self.clear()

    def clear(self) -> None:
        self.passes = 0
        self._totals: dict[str, Tensor] = {}
        self._parts: dict[tuple[str, float], list[Tensor]] = {}

    def add(self, losses: dict[str, LossPart], chosen: Tensor, kept: Tensor) -> None:
        self.passes += 1
        tallies_in_use.add(self)
        for name, (terms, factor) in {**losses, "chosen": (chosen, 1), "kept": (kept, 1)}.items():
            self._parts.setdefault((name, factor), []).append(terms.detach())
        if self.passes % _PASSES_PER_SUM == 0:
            self._sum_parts()

    def _sum_parts(self) -> None:
        for (name, factor), parts in self._parts.items():
            if name in LOSSES:
                total = torch.cat([part.reshape(-1) for part in parts]).sum() * factor
            else:
                total = torch.stack(parts).sum(0)
            self._totals[name] = total + self._totals.get(name, 0)
        self._parts = {}

    @property
    def totals(self) -> dict[str, Tensor]:
        self._sum_parts()
        return self._totals


@dataclasses.dataclass(frozen=True)
class MoEMetrics:
    """Over all ranks and all training passes since the last collection."""

    losses: dict[str, float]  # without their coefficients, averaged over the MoE layers
    layers: list[int]  # global indices, from 0
    load: np.ndarray  # [MoE layers, experts]: rows computed, and then the tokens of each zero expert
    rank_load: np.ndarray  # [MoE layers, expert-parallel ranks]
    dropped_share: float
    layer_losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # for each of `layers`
    zero_experts: int = 0

    @property
    def zero_share(self) -> float:
        """The part of all choices that went to zero experts."""
        return float(1 - _real(self.load, self.zero_experts).sum() / max(self.load.sum(), 1))

    @property
    def expert_imbalance(self) -> float:
        """The busiest expert's load over the mean, in the worst layer."""
        return _worst_ratio(self.load)

    @property
    def rank_imbalance(self) -> float:
        return _worst_ratio(self.rank_load)

    @property
    def idle_experts(self) -> int:
        return int((self.load == 0).sum())


def _real(load: np.ndarray, zero_experts: int) -> np.ndarray:
    return load[:, : load.shape[1] - zero_experts]


def load_by_rank(load: np.ndarray, ranks: int, zero_experts: int) -> np.ndarray:
    """[layers, experts] -> [layers, ranks]. Zero experts are no rank's load."""
    return _real(load, zero_experts).reshape(len(load), ranks, -1).sum(2)


def _worst_ratio(load: np.ndarray) -> float:
    return float((load.max(1) * load.shape[1] / np.maximum(load.sum(1), 1)).max())


def collect_moe_metrics(model: Iterable[torch.nn.Module], config: TransformerConfig) -> MoEMetrics | None:
    """Fetch and clear the routers' totals. Every rank must call this. None if nothing was routed."""
    if config.num_moe_experts is None:
        return None
    place = device.current_device()
    depth = config.num_layers + (config.mtp_num_layers or 0)
    counts = torch.zeros(2, depth, router_width(config), dtype=torch.int64, device=place)
    sums = torch.zeros(len(LOSSES), 2, depth, device=place)  # each loss, and the micro-batches that it is a part of
    for router in (module for chunk in model for module in chunk.modules()):
        if isinstance(tally := getattr(router, "tally", None), RouterTally) and tally.passes:
            layer = (getattr(router, "layer_number", None) or 1) - 1
            counts[:, layer] += torch.stack([tally.totals["chosen"], tally.totals["kept"]])
            for row, name in zip(sums[:, :, layer], LOSSES, strict=True):
                if name in tally.totals:
                    row[0] += tally.totals[name]
                    row[1] += tally.passes / config.group("tp-cp").size
            tally.clear()
    chosen, kept = collectives.all_reduce(counts, collectives.world(), what="expert loads").wait().cpu().numpy()
    totals = collectives.all_reduce(sums, collectives.world(), what="router losses").wait().cpu().double().numpy()
    layers = np.flatnonzero(chosen.sum(1))
    if len(layers) == 0:
        return None
    zero_experts = config.our_view().num_zero_experts or 0
    found = {name: pair[:, layers] for name, pair in zip(LOSSES, totals, strict=True) if pair[1].any()}
    return MoEMetrics(
        losses={name: float(total.sum() / passes.sum()) for name, (total, passes) in found.items()},
        layer_losses={name: (total / passes.clip(min=1e-9)).tolist() for name, (total, passes) in found.items()},
        layers=layers.tolist(),
        load=kept[layers],
        rank_load=load_by_rank(kept[layers], ExpertPlacement.of(config).owners.size, zero_experts),
        zero_experts=zero_experts,
        dropped_share=float(1 - kept.sum() / chosen.sum()),
    )
