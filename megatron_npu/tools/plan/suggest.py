"""Ranks the layouts that fit a device. The model is built once, and each layout's share of it is computed."""

import argparse
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.context_parallel.method import ranks_dividing_heads
from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import ConfigError
from megatron_npu.tools.plan.build import Holdings
from megatron_npu.tools.plan.headroom import Headroom
from megatron_npu.tools.plan.launch import Launch, flag_of, layout_options
from megatron_npu.tools.plan.planning import Plan, make_plan
from megatron_npu.tools.plan.stages import chunk_layers, gradient_size, plan_stages
from megatron_npu.tools.plan.step_time import seconds_per_sample
from megatron_npu.training.flags.own_flags import our_view

_LONG_SEQUENCE = 4096  # context parallelism is tried while it leaves each rank this many positions
_MOST_STAGES, _MOST_CHUNKS, _MOST_CHECKS = 32, 4, 150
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

    @property
    def is_v_shaped(self) -> bool:
        return isinstance(self.schedule, DualPipeV)

    def options(self) -> dict[str, Any]:
        interleaves = self.schedule.chunks > 1 and not self.is_v_shaped
        return {
            **layout_options(self.layout),
            "num_virtual_stages_per_pipeline_rank": self.schedule.chunks if interleaves else None,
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
    needed_bytes: int  # with HCCL's buffers
    routing_bytes: int  # what uneven routing adds to that
    time_parts: dict[str, float]  # seconds for each sample, by what they are spent on
    is_given: bool = False  # the launch as it stands, of which `choice` holds only the layout

    @property
    def seconds(self) -> float:
        return sum(self.time_parts.values())

    @property
    def loaded_bytes(self) -> int:
        return self.needed_bytes + self.routing_bytes

    def is_like(self, other: "Suggestion") -> bool:
        """The same launch, if perhaps spelt with other flags."""
        return (
            (self.choice.layout, self.choice.schedule.chunks) == (other.choice.layout, other.choice.schedule.chunks)
            and math.isclose(self.seconds, other.seconds, rel_tol=1e-3)
            and math.isclose(self.peak_bytes, other.peak_bytes, rel_tol=1e-2)
        )


@dataclasses.dataclass(frozen=True)
class Ranking:
    best: list[Suggestion]  # the fastest first, and all with the headroom
    given: Suggestion | None  # None if the launch's own layout breaks a rule
    given_place: int | None  # from 1; None if it lacks the headroom, or is too far down to count
    passed_over: Suggestion | None  # the fastest that would beat them all, and fits only without the headroom


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def _layouts(args: argparse.Namespace, world_size: int, node_size: int) -> Iterator[Topology]:
    groups = (args.num_query_groups or 1) if args.group_query_attention else args.num_attention_heads
    most_cp = max(args.seq_length // _LONG_SEQUENCE, args.context_parallel_size)
    settings = our_view(argparse.Namespace(**vars(args) | {"features": args}))
    for pp in _divisors(world_size, min(args.num_layers, _MOST_STAGES)):
        width = world_size // pp
        for tp in _divisors(math.gcd(width, groups), node_size):
            splits_experts = args.moe_token_dispatcher_type == "alltoall_seq" or args.moe_tp_extend_ep
            shards = [tp] if splits_experts or not args.num_moe_experts else {1, tp}
            heads = args.num_attention_heads // tp
            sharers = [cp for cp in _divisors(width // tp, most_cp) if heads % ranks_dividing_heads(settings, cp) == 0]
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
            schedule = Schedule(layout.pp, microbatches, chunks)
            if args.schedules_method and chunks == 1 and layout.pp > 1 and not extra and layers % 2 == 0:
                schedule = DualPipeV(layout.pp, microbatches, splits_last_passes=args.dualpipev_dw_detach)
            yield Choice(layout, schedule, uneven)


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


def defaults_in_the_way(launch: Launch) -> list[str]:
    """Flags that a suggestion assumes to be unset, and that the script sets by default. No flag can unset them."""
    names = (*_REPLACED, "num_virtual_stages_per_pipeline_rank")
    args = dataclasses.replace(launch.without(*names), edited=launch.edited).parsed()
    return [flag_of(name) for name in names if getattr(args, name)]


def _is_valid(launch: Launch) -> bool:
    try:
        launch.checked()
    except ConfigError:
        return False
    return True


class _Estimator:
    def __init__(self, plan: Plan, node_size: int, headroom: Headroom) -> None:
        self.plan, self.node_size, self.headroom = plan, node_size, headroom
        self.args = our_view(argparse.Namespace(**{**vars(plan.args), "use_distributed_optimizer": True}))
        # By layer number or end of the pipeline: elements that are [replicated, split over TP, experts'].
        self.parts: dict[int | str, list[int]] = {}
        for name, weight in plan.weights.items():
            path = name.split(".")
            part = int(path[2]) if path[:2] == ["decoder", "layers"] else "first" if path[0] == "embedding" else "last"
            self.parts.setdefault(part, [0, 0, 0])[2 if weight.is_expert else weight.is_split] += weight.elements
        if not any(isinstance(part, int) for part in self.parts):
            raise ConfigError("--suggest needs a model whose layers are in decoder.layers, as GPTModel's are; drop it")
        held, layout = max((stage.holdings for stage in plan.stages), key=lambda held: held.weights), plan.layout
        owned: float = held.dense_parameters + held.expert_parameters
        if plan.args.use_distributed_optimizer:
            owned = held.dense_parameters / (layout.dp * layout.cp) + held.expert_parameters / layout.edp
        self.state_bytes = held.optimizer / owned, held.optimizer_on_host / owned
        self.muon = max((stage.holdings.muon for stage in plan.stages), key=lambda cost: cost.flops)  # for all layouts
        frozen = held.frozen_dense_parameters + held.frozen_expert_parameters
        self.frozen_share = frozen / (held.dense_parameters + held.expert_parameters)
        self.copy_bytes = held.quantized_weights / (held.dense_parameters + held.expert_parameters)

    def _config(self, choice: Choice) -> Any:
        """Not checked, which takes far longer than an estimate."""
        config, options = copy.copy(self.plan.config), dict.fromkeys(_REPLACED) | choice.options()
        vars(config).update(options, virtual_pipeline_model_parallel_size=choice.schedule.chunks)
        method = "dualpipev" if choice.is_v_shaped else None
        config.features = dataclasses.replace(
            config.features, num_layer_list=choice.layer_list, schedules_method=method
        )
        return config

    def _holdings(self, choice: Choice, rank: int, chunks: list[range]) -> Holdings:
        layout, is_last = choice.layout, rank == choice.schedule.placement.end_ranks[1]
        has_copy = is_last and (self.plan.config.mtp_num_layers or not self.args.untie_embeddings_and_output_weights)
        names: list[int | str] = [*itertools.chain(*chunks)]
        names += ["first"] * ((rank == 0) + bool(has_copy and layout.pp > 1)) + ["last"] * is_last
        parts = [self.parts[name] for name in names if name in self.parts]
        replicated, split, experts = (sum(part[kind] for part in parts) for kind in range(3))
        dense, experts = replicated + split // layout.tp, experts // (layout.ep * layout.etp)
        owned = dense / (layout.dp * layout.cp) + experts / layout.edp
        weights, gradients = (
            (dense + experts) * self.args.params_dtype.itemsize,
            round((dense + experts) * (1 - self.frozen_share)) * gradient_size(self.args),
        )
        frozen = (round(count * self.frozen_share) for count in (dense, experts))
        state, copies = (round(owned * each) for each in self.state_bytes), round((dense + experts) * self.copy_bytes)
        held = Holdings(dense, experts, weights, gradients, *state, *frozen)
        return dataclasses.replace(held, quantized_weights=copies, muon=self.muon)

    def _estimate(self, choice: Choice, config: Any, args: argparse.Namespace, holdings: list[Holdings]) -> Suggestion:
        layout, schedule = choice.layout, dataclasses.replace(choice.schedule, paired=config.pairs_passes)
        stages = plan_stages(config, args, layout, schedule, holdings)
        needed = loaded = max(stage.needed for stage in stages)
        if uneven := self.headroom.busiest_rank_config(config):
            loaded = max(needed, *(stage.needed for stage in plan_stages(uneven, args, layout, schedule, holdings)))
        times = seconds_per_sample(stages, layout, schedule, self.node_size)
        return Suggestion(choice, max(stage.peak for stage in stages), needed, loaded - needed, times)

    def given(self) -> Suggestion:
        plan = self.plan
        choice = Choice(plan.layout, plan.schedule, None, plan.config.recompute_granularity == "full")
        estimate = self._estimate(choice, plan.config, plan.args, [stage.holdings for stage in plan.stages])
        return dataclasses.replace(estimate, is_given=True)

    def fitting(self, choice: Choice) -> Iterator[Suggestion]:
        """What fits the device: without recompute, and with it too unless the first leaves the headroom."""
        holdings = [self._holdings(choice, *pair) for pair in enumerate(chunk_layers(self._config(choice)))]
        if any(held.weights + held.gradients + held.optimizer > self.headroom.memory for held in holdings):
            return
        for variant in (choice, dataclasses.replace(choice, recomputes=True)):
            estimate = self._estimate(variant, self._config(variant), self.args, holdings)
            if estimate.needed_bytes <= self.headroom.memory:
                yield estimate
            if estimate.loaded_bytes <= self.headroom.usable:
                return


def suggest(launch: Launch, plan: Plan, is_own_plan: bool, headroom: Headroom, node_size: int, count: int) -> Ranking:
    """The fastest layouts that leave the headroom and break no rule. Features and batch sizes stay as they are."""
    completed = launch.completed()[0].on(plan.layout.world_size)
    estimator = _Estimator(plan, node_size, headroom)
    choices = _choices(completed.parsed(), plan.layout.world_size, node_size)
    found = [estimate for choice in choices for estimate in estimator.fitting(choice)]
    if given := estimator.given() if is_own_plan else None:
        found = [given, *(each for each in found if not each.is_like(given))]
    # Nobody should change a launch for a tie.
    found.sort(key=lambda each: (each.seconds, not each.is_given, each.loaded_bytes))

    def valid(estimates: list[Suggestion]) -> Iterator[Suggestion]:
        checked = estimates[:_MOST_CHECKS]
        return (each for each in checked if each.is_given or _is_valid(each.choice.applied_to(completed)))

    roomy = [each for each in found if each.loaded_bytes <= headroom.usable]
    last = next((place for place, each in enumerate(roomy[:_MOST_CHECKS], 1) if each.is_given), None)
    ranked = list(valid(roomy[:last])) if last else []
    given_place = len(ranked) or None
    ranked += itertools.islice(valid(roomy[last:]), max(count - len(ranked), 0))
    fastest = ranked[0].seconds if ranked else math.inf
    tight = [each for each in found if each.seconds < fastest and headroom.usable < each.loaded_bytes]
    passed_over = next(valid([each for each in tight if not each.is_given]), None)
    return Ranking(ranked[:count], given, given_place, passed_over)
