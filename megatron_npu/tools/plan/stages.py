"""A step on each pipeline rank: its memory at the fullest moment of the schedule, and its traffic."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_npu.core.models.cost import TOTALS, Cost, others_share
from megatron_npu.core.pipeline_parallel.early_recompute import dropped_passes
from megatron_npu.core.pipeline_parallel.orders import Pair, Pass, Schedule, WeightPass, passes_of
from megatron_npu.core.runtime.stage_placement import StagePlacement
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.tools.plan.buffers import buffer_bytes
from megatron_npu.tools.plan.build import Holdings
from megatron_npu.tools.plan.layers import LayerCosts
from megatron_npu.tools.plan.pairs import pair_peak, peaks_by_turn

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
    activations_on_host: int = 0
    recomputed_flops: float = 0  # a part of `flops`

    @property
    def peak(self) -> int:
        held = self.holdings
        return (
            held.weights + held.gradients + held.optimizer + max(self.activations + held.quantized_weights, self.update)
        )

    @property
    def needed(self) -> int:
        return self.peak + sum(self.buffers.values())


def chunk_layers(config: Any) -> list[list[range]]:
    """For each pipeline rank, the layers of its chunks."""
    layers = config.layers_by_stage(placement := config.stage_placement())
    return [[layers[stage] for stage in placement.stages_of(rank)] for rank in range(placement.ranks)]


def bubble(schedule: Schedule) -> float:
    """The share of a step in which a rank waits, if all stages are equally fast."""
    return schedule.idle_time() / (schedule.idle_time() + schedule.busy_time())


class _Moment(NamedTuple):
    """What a rank holds while a pass runs, counted by chunk and including that pass.

    Passes whose activations are dropped and recomputed count as further chunks.
    """

    chunk: int
    is_split: bool
    alive: tuple[int, ...]  # passes whose activations are kept
    deferred: tuple[int, ...]  # earlier backward passes whose weight gradients still wait
    partner: int | None  # the chunk of the forward pass that is paired with it, which the counts include too


@functools.cache
def _moments(schedule: Schedule, rank: int, dropped: frozenset[Pass]) -> set[_Moment]:
    def chunk_of(step: Pass) -> int:
        return schedule.placement.chunk_of(step.stage) + schedule.chunks * (step in dropped)

    kinds, split = schedule.chunks * (2 if dropped else 1), schedule.split_passes(rank)
    alive, deferred, moments = [0] * kinds, [0] * kinds, set()
    for step in schedule.steps(rank):
        if isinstance(step, WeightPass):
            deferred[chunk_of(step.backward)] -= 1
        for each in passes_of(step):
            chunk = chunk_of(each)
            alive[chunk] += each.direction == "forward"
            partner = chunk_of(step.forward) if isinstance(step, Pair) else None
            # A pair counts once, and a first pass without grad needs little.
            if each.direction == "backward" or (partner is None and each not in dropped):
                moments.add(_Moment(chunk, each in split, tuple(alive), tuple(deferred), partner))
            alive[chunk] -= each.direction == "backward"
            deferred[chunk] += each in split
    return moments


def _fullest(
    schedule: Schedule, rank: int, costs: Sequence[Cost], turns: list[list[float]], config: Any
) -> tuple[float, int, float]:
    """The most bytes on the device, passes in flight, and bytes on the host."""
    group = schedule.group_size or schedule.ranks
    if schedule.microbatches > 4 * group:  # by then the pattern only repeats
        schedule = dataclasses.replace(schedule, microbatches=4 * group)
    dropped = dropped_passes(schedule, rank, config)
    moments, costs = _moments(schedule, rank, dropped), costs if dropped else costs[: schedule.chunks]
    waiting = [cost.backward[TOTALS.index("deferred")] for cost in costs]

    def size(moment: _Moment) -> float:
        own = costs[moment.chunk]
        held = sum(count * cost.kept for count, cost in zip(moment.alive, costs, strict=True))
        held += sum(count * each for count, each in zip(moment.deferred, waiting, strict=True))
        if moment.partner is not None:
            return held - own.kept - costs[moment.partner].kept + pair_peak(turns[moment.partner], turns[moment.chunk])
        # Layer by layer, a split pass trades its activations for the deferred tensors.
        return held + own.peak - own.kept + max(waiting[moment.chunk] - own.kept, 0) * moment.is_split

    on_host = (sum(count * cost.host for count, cost in zip(each.alive, costs, strict=True)) for each in moments)
    return max(map(size, moments)), max(sum(moment.alive) for moment in moments), max(on_host)


def _links_used(placement: StagePlacement, rank: int) -> list[int]:
    """For each boundary between this rank and another, its place on the ring."""
    sides = ((placement.rank_of(stage), placement.rank_of(stage + 1), stage) for stage in range(placement.last_stage))
    return [a if placement.goes_up(stage) else b for a, b, stage in sides if (a == rank) != (b == rank)]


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
        dropped = [
            placement.chunk_of(step.stage)
            for step in dropped_passes(schedule, rank, config)
            if step.direction == "forward"
        ]
        again = [model.stage(layers, chunk, *ends[chunk], True) for chunk, layers in enumerate(chunks) if dropped]
        paired = enumerate(chunks if schedule.has_pairs else [])
        turns = [peaks_by_turn(model, layers, chunk, *ends[chunk], costs[chunk]) for chunk, layers in paired]
        turns += [[cost.peak] * len(own) for cost, own in zip(again, turns, strict=False)]
        activations, in_flight, on_host = _fullest(schedule, rank, [*costs, *again], turns, config)
        if layout.pp > 1:  # a message on its way in, and one on its way out
            activations += 2 * model.stream
        whole = sum(costs, Cost()) * schedule.microbatches
        added = sum(again[chunk].backward - costs[chunk].backward for chunk in dropped)
        sent = dict(zip(TOTALS, (whole.forward + whole.backward + added).tolist(), strict=True))
        extras = round(on_host), sent.pop("recomputed")
        sent |= _replica_traffic(args, layout, held)
        del sent["deferred"]
        sent["pp"] = schedule.microbatches * model.stream * len(links := _links_used(placement, rank))
        sent["embedding"] = _embedding_traffic(config, args, layout) * (placement.end_ranks.count(rank) == 1)
        for part, amount in {"flops": held.muon.flops, **held.muon.sent_bytes}.items():
            sent[part] += amount
        flops, by_group = sent.pop("flops"), {group: round(size) for group, size in sent.items()}
        buffers = buffer_bytes(config, args, layout, by_group, links=2 * len(set(links)))
        update = max(_update_bytes(config, held), held.muon.temporary_bytes)
        stages.append(Stage(chunks, held, round(activations), update, in_flight, flops, by_group, buffers, *extras))
    return stages
