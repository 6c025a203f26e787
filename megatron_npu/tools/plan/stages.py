"""A step on each pipeline rank: its memory at the fullest moment of the schedule, and its traffic."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.models.cost import TOTALS, Cost, others_share
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.tools.plan.buffers import buffer_bytes
from megatron_npu.tools.plan.build import Holdings
from megatron_npu.tools.plan.layers import LayerCosts

_WIDENED_BATCH, _WIDENED_BYTES = 2**26, 16  # under --reuse-fp32-param: elements updated at once, and bytes for each


@dataclasses.dataclass(frozen=True)
class Stage:
    """One rank of a pipeline stage, in bytes."""

    layers: list[range]  # of each chunk
    holdings: Holdings
    activations: int
    update: int  # temporaries of the optimizer's step, when no activations are left
    in_flight: int  # forward passes whose backward pass is still to come
    flops: float
    sent: dict[str, int]  # in a step, by group
    buffers: dict[str, int]  # HCCL's, by communicator

    @property
    def peak(self) -> int:
        held = self.holdings
        return held.weights + held.gradients + held.optimizer + max(self.activations, self.update)

    @property
    def needed(self) -> int:
        return self.peak + sum(self.buffers.values())


def chunk_layers(config: Any) -> list[list[range]]:
    """For each pipeline rank, the layers of its chunks."""
    layers = config.layers_by_stage(placement := config.stage_placement())
    return [[layers[stage] for stage in placement.stages_of(rank)] for rank in range(placement.ranks)]


def bubble(schedule: Schedule) -> float:
    """The share of a step in which a rank waits, if all stages are equally fast."""
    return (schedule.ranks - 1) / (schedule.ranks - 1 + schedule.microbatches * schedule.chunks)


@functools.cache
def _moments(schedule: Schedule, rank: int) -> set[tuple[int, tuple[int, ...]]]:
    """For each backward pass: its chunk, and the passes that every chunk then keeps. A forward pass needs no more."""
    alive, moments = [0] * schedule.chunks, set()
    for step in schedule.passes(rank):
        chunk = schedule.placement.chunk_of(step.stage)
        alive[chunk] += step.direction == "forward"
        moments.add((chunk, tuple(alive)))
        alive[chunk] -= step.direction == "backward"
    return moments


def _fullest(schedule: Schedule, rank: int, costs: Sequence[Cost]) -> tuple[float, int]:
    group = schedule.group_size or schedule.ranks
    if schedule.microbatches > 4 * group:  # by then the pattern only repeats
        schedule = dataclasses.replace(schedule, microbatches=4 * group)
    moments = _moments(schedule, rank)
    sizes = (
        sum(count * cost.kept for count, cost in zip(alive, costs, strict=True)) + costs[chunk].peak - costs[chunk].kept
        for chunk, alive in moments
    )
    return max(sizes), max(sum(alive) for _, alive in moments)


def _update_bytes(config: Any, held: Holdings) -> int:
    if config.features.swap_optimizer:
        return held.optimizer_on_host // (config.features.swap_optimizer_times or 1)
    return _WIDENED_BYTES * min(held.optimizer // 10, _WIDENED_BATCH) if config.features.reuse_fp32_param else 0


def gradient_size(args: argparse.Namespace) -> int:
    return args.params_dtype.itemsize if args.o2_gradient else 4


def _replica_traffic(args: argparse.Namespace, layout: Topology, held: Holdings) -> dict[str, float]:
    """The distributed optimizer gathers weights in place of the reduced gradients."""
    each = gradient_size(args) + (args.params_dtype.itemsize if args.use_distributed_optimizer else gradient_size(args))
    return {
        "dp": (held.dense_parameters - held.frozen_dense_parameters) * each * others_share(layout.dp * layout.cp),
        "edp": (held.expert_parameters - held.frozen_expert_parameters) * each * others_share(layout.edp),
    }


def _embedding_traffic(config: Any, args: argparse.Namespace, layout: Topology) -> float:
    has_copy = layout.pp > 1 and (config.mtp_num_layers or not args.untie_embeddings_and_output_weights)
    if args.lora_target_modules or not has_copy:
        return 0
    owners = layout.tp * (layout.dp * layout.cp if args.use_distributed_optimizer else 1)
    return gradient_size(args) * args.padded_vocab_size * config.hidden_size / owners


def plan_stages(
    config: Any, args: argparse.Namespace, layout: Topology, schedule: Schedule, holdings: Sequence[Holdings]
) -> list[Stage]:
    model, placement, stages = LayerCosts(config, args), schedule.placement, []
    for rank, (chunks, held) in enumerate(zip(chunk_layers(config), holdings, strict=True)):
        ends = [(stage == 0, stage == placement.last_stage) for stage in placement.stages_of(rank)]
        costs = [model.stage(layers, chunk, *ends[chunk]) for chunk, layers in enumerate(chunks)]
        activations, in_flight = _fullest(schedule, rank, costs)
        if layout.pp > 1:  # a message on its way in, and one on its way out
            activations += 2 * model.stream
        whole = sum(costs, Cost()) * schedule.microbatches
        sent = dict(zip(TOTALS, (whole.forward + whole.backward).tolist(), strict=True))
        sent |= _replica_traffic(args, layout, held)
        sent["pp"] = schedule.microbatches * model.stream * sum(2 - first - last for first, last in ends)
        sent["embedding"] = _embedding_traffic(config, args, layout) * (rank in placement.end_ranks)
        for part, amount in {"flops": held.muon.flops, **held.muon.sent_bytes}.items():
            sent[part] += amount
        flops, by_group = sent.pop("flops"), {group: round(size) for group, size in sent.items()}
        neighbours = sum(not all(is_end) for is_end in zip(*ends, strict=True))
        buffers = buffer_bytes(config, args, layout, by_group, links=2 * neighbours)
        update = max(_update_bytes(config, held), held.muon.temporary_bytes)
        stages.append(Stage(chunks, held, round(activations), update, in_flight, flops, by_group, buffers))
    return stages
