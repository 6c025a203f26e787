"""Time a GPT's step under 1F1B and DualPipeV against a prediction, and sending four tensors against sending one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Durations, Schedule
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.pipeline_gpt import GptRank
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload, workload_named


@dataclasses.dataclass
class PipelineFlags(WorkloadFlags):
    ranks: int = option(2, "Pipeline ranks.", least=2)
    micro_batches: int = option(8, "Micro-batches in a step.", least=1)


class _Stage(nn.Module):
    """MLPs with the arithmetic of the workload's routed experts. No router, so that every pass takes equally long."""

    def __init__(self, work: Workload, dtype: torch.dtype, ranks: int) -> None:
        super().__init__()
        features = FeatureConfig(use_multiparameter_pipeline_model_parallel=True)
        self.config = TransformerConfig(num_layers=1, hidden_size=work.hidden, num_attention_heads=1, features=features)
        width = 3 * work.topk * work.expert_width // 2
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(work.hidden, width), nn.SiLU(), nn.Linear(width, work.hidden))
            for _ in range(max(work.layers // ranks, 1))
        ).to(device.current_device(), dtype)
        self.data = torch.randn(work.length, work.micro_batch, work.hidden).to(device.current_device(), dtype)
        self.received: list[Tensor] = []

    def set_input_tensor(self, tensors: list[Tensor]) -> None:
        self.received = tensors

    def forward(self, pieces: int) -> Any:
        # Both sides join and cut, so that they differ only in their messages.
        hidden = self.data if parallel_state.is_pipeline_first_stage() else torch.cat(self.received)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return hidden.float().square().mean() if parallel_state.is_pipeline_last_stage() else hidden.chunk(pieces)


class _Rank:
    def __init__(self, work: Workload, dtype: torch.dtype, micro_batches: int) -> None:
        parallel_state.initialize_model_parallel(1, dist.get_world_size())
        self.stage, self.micro_batches = _Stage(work, dtype, dist.get_world_size()), micro_batches
        device.keep_freed_memory()

    def pipelined(self, pieces: int) -> None:
        def forward_step(_: None, model: nn.Module) -> tuple[Any, Callable[..., Any]]:
            return model(pieces), lambda loss: (loss, {})

        get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=None, model=self.stage, num_microbatches=self.micro_batches
        )


class _Slot:
    """Holds one model after another, so that the processes start only once."""

    held: Any = None

    def fill(self, build: Callable[..., Any], *args: Any) -> None:
        self.held = None
        parallel_state.destroy_model_parallel()
        self.held = build(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.held, method)(*args)


def _prediction(team: Team, schedule: Schedule) -> float:
    """The step's seconds if every pass took as long as it does alone, and transfers no time."""
    team.time("call", "alone")
    durations: dict[int, Durations] = {stage: each for own in team.results for stage, each in own.items()}
    return max(end for _, end in schedule.timeline(durations.__getitem__).values())


def _gpt_ratio(team: Team, flags: PipelineFlags, name: str, schedule: Schedule) -> tuple[list[str], Figure]:
    work, is_v_shaped = workload_named(flags.model), isinstance(schedule, DualPipeV)
    team.time("fill", GptRank, work, flags.dtype, flags.micro_batches, is_v_shaped)
    sides = {"step": lambda: team.time("call", "step"), "alone": lambda: _prediction(team, schedule)}
    step, predicted = alternate(sides, flags.rounds).values()
    ratio = step.best / predicted.best
    row = [f"GPT, {name}", f"{step.best:.3f}", step.spread, f"{predicted.best:.3f}", f"{ratio:.2f}x"]
    return row, Figure(f"pipeline: {name}'s time over the prediction", ratio, most=1.1)


def main(argv: Sequence[str]) -> None:
    flags = parse_options(PipelineFlags, "bench pipeline", __doc__, argv)
    sizes = flags.ranks, flags.micro_batches
    schedules = {"1F1B": Schedule(*sizes), "DualPipeV": DualPipeV(*sizes, splits_last_passes=True)}
    with Team(flags.ranks, _Slot) as team:
        rows, figures = zip(*(_gpt_ratio(team, flags, *each) for each in schedules.items()), strict=True)
        team.time("fill", _Rank, workload_named(flags.model), flags.dtype, flags.micro_batches)
        sides = {pieces: functools.partial(team.time, "call", "pipelined", pieces) for pieces in (1, 4)}
        one, four = alternate(sides, flags.rounds).values()
    print(flags.heading(flags.ranks, team.threads))
    print_table(
        [
            ["", "s/step", "spread", "predicted", "ratio"],
            *rows,
            ["MLPs, 1 tensor", f"{one.best:.3f}", one.spread, "", ""],
            ["MLPs, 4 tensors", f"{four.best:.3f}", four.spread, "", ""],
        ]
    )
    for name, figure in zip(schedules, figures, strict=True):
        print(f"{name}'s step time over the prediction: {figure.value:.2f}x")
    print(f"4 tensors over the same bytes in 1: {four.best / one.best:.2f}x")
    flags.record([*figures, Figure("pipeline: 4 tensors over 1", four.best / one.best, most=1.05)])
