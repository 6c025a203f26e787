"""Time a pipelined step beside what its bubble predicts, and four tensors a boundary beside the same bytes in one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload, workload_named


@dataclasses.dataclass
class PipelineFlags(WorkloadFlags):
    ranks: int = option(2, "Pipeline stages.", least=2)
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

    def alone(self) -> None:
        """This stage's passes of one step, with no schedule and nothing sent."""
        for _ in range(self.micro_batches):
            self.stage.set_input_tensor([self.stage.data.detach().requires_grad_()])
            output = self.stage(1)
            torch.autograd.backward(output, None if parallel_state.is_pipeline_last_stage() else self.stage.data)

    def pipelined(self, pieces: int) -> None:
        def forward_step(_: None, model: nn.Module) -> tuple[Any, Callable[..., Any]]:
            return model(pieces), lambda loss: (loss, {})

        get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=None, model=self.stage, num_microbatches=self.micro_batches
        )


def main(argv: Sequence[str]) -> None:
    flags = parse_options(PipelineFlags, "bench pipeline", __doc__, argv)
    build = functools.partial(_Rank, workload_named(flags.model), flags.dtype, flags.micro_batches)
    with Team(flags.ranks, build) as team:
        sides = {
            "the slowest stage alone": functools.partial(team.time, "alone"),
            "1F1B, 1 tensor": functools.partial(team.time, "pipelined", 1),
            "1F1B, 4 tensors": functools.partial(team.time, "pipelined", 4),
        }
        timings = alternate(sides, flags.rounds)
    alone, one, four = (timing.best for timing in timings.values())
    bubble = (flags.ranks - 1) / flags.micro_batches
    print(flags.heading(flags.ranks, team.threads))
    print_table([["", "s/step", "spread"], *([name, f"{t.best:.3f}", t.spread] for name, t in timings.items())])
    print(f"predicted, with a bubble of {bubble:.1%}: {alone * (1 + bubble):.3f} s")
    print(f"step time over the prediction: {one / alone / (1 + bubble):.2f}x")
    print(f"4 tensors over the same bytes in 1: {four / one:.2f}x")
    flags.record(
        [
            Figure("pipeline: time over the prediction", one / alone / (1 + bubble), most=1.1),
            Figure("pipeline: 4 tensors over 1", four / one, most=1.05),
        ]
    )
