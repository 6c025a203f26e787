"""Ranks the layouts that fit a device. One real build gives the model's tensors, and arithmetic deals them out."""

import argparse
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import ConfigError
from megatron_npu.tools.plan.build import Holdings
from megatron_npu.tools.plan.launch import Launch, layout_options
from megatron_npu.tools.plan.planning import Plan, make_plan
from megatron_npu.tools.plan.stages import Stage, bubble, chunk_layers, gradient_size, plan_stages

# Round figures for one accelerator. Only their ratios matter, and only to the order of the suggestions.
_FLOPS, _BYTES_WITHIN_NODE, _BYTES_BETWEEN_NODES = 150e12, 100e9, 20e9
_LONG_SEQUENCE = 4096  # context parallelism is tried while it leaves each rank this many positions
_MOST_STAGES, _MOST_CHUNKS, _MOST_CHECKS = 32, 4, 150
_GROUP_AXES = {"dp": "dp-cp", "embedding": "pp"}
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_REPLACED = (
    *("num_layers_per_virtual_pipeline_stage", "microbatch_group_size_per_vp_stage", "num_layer_list"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage", "recompute_activations"),
    *("recompute_modules", *_FULL_RECOMPUTE),
)


@dataclasses.dataclass(frozen=True)
class Choice:
    layout: Topology
    schedule: Schedule
    layer_list: tuple[int, ...] | None
    recomputes: bool = False

    def options(self) -> dict[str, Any]:
        return {
            **layout_options(self.layout),
            "num_virtual_stages_per_pipeline_rank": self.schedule.chunks if self.schedule.chunks > 1 else None,
            "num_layer_list": self.layer_list,
            "sequence_parallel": self.layout.tp > 1,
            "use_distributed_optimizer": True,
            **(_FULL_RECOMPUTE if self.recomputes else {}),
        }

    def applied_to(self, launch: Launch) -> Launch:
        return launch.without(*_REPLACED).changed(**self.options())


@dataclasses.dataclass(frozen=True)
class Suggestion:
    choice: Choice
    peak_bytes: int
    needed_bytes: int
    seconds_per_sample: float


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def _layouts(args: argparse.Namespace, world_size: int, node_size: int) -> Iterator[Topology]:
    groups = (args.num_query_groups or 1) if args.group_query_attention else args.num_attention_heads
    most_cp = max(args.seq_length // _LONG_SEQUENCE, args.context_parallel_size)
    for pp in _divisors(world_size, min(args.num_layers, _MOST_STAGES)):
        width = world_size // pp
        for tp in _divisors(math.gcd(width, groups), node_size):
            splits_experts = args.moe_token_dispatcher_type == "alltoall_seq" or args.moe_tp_extend_ep
            shards = [tp] if splits_experts or not args.num_moe_experts else {1, tp}
            sharers = _divisors(math.gcd(width // tp, args.num_attention_heads // tp), most_cp)
            for etp, cp in itertools.product(shards, sharers):
                for ep in reversed(_divisors(math.gcd(width // etp, args.num_moe_experts or 1), width)):
                    if ep > 1 or not args.moe_alltoall_overlap_comm:
                        yield Topology(world_size, tp, pp, cp, ep, etp)


def _choices(args: argparse.Namespace, world_size: int, node_size: int) -> Iterator[Choice]:
    for layout in _layouts(args, world_size, node_size):
        per_round = args.micro_batch_size * layout.dp
        microbatches, rest = divmod(args.global_batch_size or per_round, per_round)
        layers, extra = divmod(args.num_layers, layout.pp)
        if rest or (extra and args.noop_layers):
            continue
        # The ends also hold the vocabulary, so the longer stages lie between them.
        uneven = tuple(layers + (0 < rank <= extra) for rank in range(layout.pp)) if extra else None
        interleaves = layout.pp > 1 and not extra and microbatches % layout.pp == 0
        for chunks in _divisors(layers, _MOST_CHUNKS if interleaves else 1):
            yield Choice(layout, Schedule(layout.pp, microbatches, chunks), uneven)


def plan_of_any_layout(launch: Launch, node_size: int) -> Plan | None:
    """For a launch whose own layout is at fault."""
    completed, _ = launch.completed()
    args = completed.parsed()
    sizes = (args.num_layers, args.num_attention_heads, args.seq_length, args.micro_batch_size)
    if launch.world_size and all(size and size > 0 for size in sizes):
        for choice in itertools.islice(_choices(args, launch.world_size, node_size), _MOST_CHECKS):
            if _is_valid(choice.applied_to(completed)):
                return make_plan(choice.applied_to(launch))
    return None


def _is_valid(launch: Launch) -> bool:
    try:
        launch.checked()
    except ConfigError:
        return False
    return True


class _Estimator:
    def __init__(self, plan: Plan, node_size: int) -> None:
        self.plan, self.node_size = plan, node_size
        self.args = argparse.Namespace(**{**vars(plan.args), "use_distributed_optimizer": True})
        # By layer number or end of the pipeline: elements that are [replicated, split over TP, experts'].
        self.parts: dict[int | str, list[int]] = {}
        for name, weight in plan.weights.items():
            path = name.split(".")
            part = int(path[2]) if path[:2] == ["decoder", "layers"] else "first" if path[0] == "embedding" else "last"
            self.parts.setdefault(part, [0, 0, 0])[2 if weight.is_expert else weight.is_split] += weight.elements
        held, layout = max((stage.holdings for stage in plan.stages), key=lambda held: held.weights), plan.layout
        owned: float = held.dense_parameters + held.expert_parameters
        if plan.args.use_distributed_optimizer:
            owned = held.dense_parameters / (layout.dp * layout.cp) + held.expert_parameters / layout.edp
        self.state_bytes = held.optimizer / owned, held.optimizer_on_host / owned
        frozen = held.frozen_dense_parameters + held.frozen_expert_parameters
        self.frozen_share = frozen / (held.dense_parameters + held.expert_parameters)

    def _config(self, choice: Choice) -> Any:
        """Not checked, which takes far longer than an estimate."""
        config, options = copy.copy(self.plan.config), dict.fromkeys(_REPLACED) | choice.options()
        vars(config).update(options, virtual_pipeline_model_parallel_size=choice.schedule.chunks)
        config.features = dataclasses.replace(config.features, num_layer_list=choice.layer_list)
        return config

    def _holdings(self, layout: Topology, rank: int, chunks: list[range]) -> Holdings:
        is_last = rank == layout.pp - 1
        has_copy = is_last and (self.plan.config.mtp_num_layers or not self.args.untie_embeddings_and_output_weights)
        names: list[int | str] = [*itertools.chain(*chunks)]
        names += ["first"] * bool(rank == 0 or has_copy) + ["last"] * is_last
        parts = [self.parts[name] for name in names if name in self.parts]
        replicated, split, experts = (sum(part[kind] for part in parts) for kind in range(3))
        dense, experts = replicated + split // layout.tp, experts // (layout.ep * layout.etp)
        owned = dense / (layout.dp * layout.cp) + experts / layout.edp
        weights, gradients = (
            (dense + experts) * self.args.params_dtype.itemsize,
            round((dense + experts) * (1 - self.frozen_share)) * gradient_size(self.args),
        )
        frozen = (round(count * self.frozen_share) for count in (dense, experts))
        return Holdings(
            dense, experts, weights, gradients, *(round(owned * each) for each in self.state_bytes), *frozen
        )

    def _seconds(self, choice: Choice, stage: Stage) -> float:
        """As if no transfer overlapped with arithmetic."""
        times = {
            group: size / _bandwidth(choice.layout, _GROUP_AXES.get(group, group), self.node_size)
            for group, size in stage.sent.items()
            if size
        }
        once = sum(times.pop(group, 0) for group in ("dp", "edp", "embedding"))
        return once + (stage.flops / _FLOPS + sum(times.values())) / (1 - bubble(choice.schedule))

    def fitting(self, choice: Choice, memory: float) -> Suggestion | None:
        """Without recompute if that fits, or else with it."""
        layout = choice.layout
        holdings = [self._holdings(layout, *pair) for pair in enumerate(chunk_layers(self._config(choice)))]
        if any(held.weights + held.gradients + held.optimizer > memory for held in holdings):
            return None
        for variant in (choice, dataclasses.replace(choice, recomputes=True)):
            stages = plan_stages(self._config(variant), self.args, layout, choice.schedule, holdings)
            if (needed := max(stage.needed for stage in stages)) <= memory:
                peak = max(stage.peak for stage in stages)
                seconds = max(self._seconds(variant, stage) for stage in stages)
                return Suggestion(variant, peak, needed, seconds / (choice.schedule.microbatches * layout.dp))
        return None


@functools.cache
def _bandwidth(layout: Topology, axes: str, node_size: int) -> float:
    ranks = layout.groups(axes)[0]
    return _BYTES_WITHIN_NODE if ranks[-1] < node_size else _BYTES_BETWEEN_NODES


def suggest(launch: Launch, plan: Plan, memory: float, node_size: int, count: int) -> list[Suggestion]:
    """The fastest layouts that fit in `memory` bytes and break no rule. Features and batch sizes stay as they are."""
    completed = launch.completed()[0].on(plan.layout.world_size)
    estimator, choices = _Estimator(plan, node_size), _choices(completed.parsed(), plan.layout.world_size, node_size)
    found = (suggestion for choice in choices if (suggestion := estimator.fitting(choice, memory)))
    ranked = sorted(found, key=lambda suggestion: (suggestion.seconds_per_sample, suggestion.peak_bytes))
    valid = (each for each in ranked[:_MOST_CHECKS] if _is_valid(each.choice.applied_to(completed)))
    return list(itertools.islice(valid, count))
