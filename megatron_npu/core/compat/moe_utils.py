"""The scale and the logging of the router's losses, for programs with a training loop of their own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler as MoEAuxLossAutoScaler
from megatron_npu.core.transformer.moe.metrics import LOSSES, tallies_in_use


def clear_aux_losses_tracker() -> None:
    for tally in tallies_in_use:
        tally.clear()


def _losses_by_layer() -> dict[str, dict[int, Tensor]]:
    """Summed over the micro-batches, and averaged over the data-parallel ranks."""
    place, world, tallies = device.current_device(), collectives.world(), list(tallies_in_use)
    last = torch.tensor([max((tally.layer_number or 1 for tally in tallies), default=1)], device=place)
    layers = int(collectives.all_reduce(last, world, dist.ReduceOp.MAX, "the number of layers").wait())
    sums, counts = table = torch.zeros(2, len(LOSSES), layers, device=place)
    for tally in tallies:
        for row, name in enumerate(LOSSES):
            if name in tally.totals:
                sums[row, (tally.layer_number or 1) - 1] += tally.totals[name]
                counts[row, (tally.layer_number or 1) - 1] += 1
    collectives.all_reduce(table, world, what="router losses").wait()
    means = sums / parallel_state.get_group("dp").size
    return {
        name: {layer: means[row, layer] for layer, count in enumerate(seen) if count}
        for row, (name, seen) in enumerate(zip(LOSSES, counts.tolist(), strict=True))
    }


def track_moe_metrics(
    loss_scale: float,
    iteration: int,
    writer: Any,
    wandb_writer: Any = None,
    total_loss_dict: dict[str, Any] | None = None,
    per_layer_logging: bool = False,
    force_initialize: bool = False,
    track_names: Sequence[str] | None = None,
    num_layers: int | None = None,
    moe_layer_freq: int | list[int] | None = None,
) -> None:
    """Report and clear the losses of all routers in this process. Every rank must call this.

    Each is a mean over the MoE layers, without its coefficient, times `loss_scale`: one over the micro-batches since
    the last call. The routers know their layers, so `force_initialize`, `num_layers` and `moe_layer_freq` are not read.
    """
    for name, by_layer in _losses_by_layer().items():
        if not by_layer or (track_names is not None and name not in track_names):
            continue
        values = {name: torch.stack(list(by_layer.values())).mean() * loss_scale}
        if total_loss_dict is not None:
            total_loss_dict[name] = total_loss_dict.get(name, 0) + values[name]
        if per_layer_logging:
            values |= {f"moe/{name}_layer_{layer}": loss * loss_scale for layer, loss in by_layer.items()}
        for label, value in values.items() if writer is not None else ():
            writer.add_scalar(label, value, iteration)
        if wandb_writer is not None:
            wandb_writer.log(values, iteration)
    clear_aux_losses_tracker()
