"""Time the experts of one layer, forward and backward, with accumulation fusion."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from megatron_npu.core import FeatureConfig, device
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.transformer import TransformerConfig, build_module
from megatron_npu.core.transformer.moe.moe_layer import MoESubmodules
from megatron_npu.options import parse_options
from megatron_npu.tools.bench.measure import Figure, LargeMatmul, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload, workload_named


def moe_config(work: Workload, dtype: torch.dtype, features: FeatureConfig, **settings: object) -> TransformerConfig:
    return TransformerConfig(
        num_layers=1,
        hidden_size=work.hidden,
        num_attention_heads=work.heads,
        num_moe_experts=work.experts,
        moe_ffn_hidden_size=work.expert_width,
        moe_router_topk=work.topk,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        params_dtype=dtype,
        gradient_accumulation_fusion=True,
        features=features,
        **settings,  # type: ignore[arg-type]
    )


class _Experts:
    def __init__(self, work: Workload, dtype: torch.dtype, grouped: bool) -> None:
        self.memory_before = device.peak_memory_bytes()
        features = FeatureConfig(gemm_gradient_accumulation_fusion=grouped)
        config = moe_config(work, dtype, features, moe_grouped_gemm=grouped)
        experts = build_module(MoESubmodules.standard(grouped).experts, work.experts, config)
        self.experts = DistributedDataParallel(config, DistributedDataParallelConfig(), experts)
        device.keep_freed_memory()  # as training does
        torch.manual_seed(0)
        count, self.repeats = work.micro_batch * work.length * work.topk, work.micro_batches
        self.counts = torch.randint(work.experts, (count,)).bincount(minlength=work.experts)
        like = {"dtype": dtype, "device": device.current_device()}
        self.rows, self.grad = torch.randn(2, count, work.hidden, **like)  # type: ignore[call-overload]
        self.probs = self.rows.new_empty(count).uniform_()
        self.flops = self.repeats * 18.0 * count * work.hidden * work.expert_width

    def step(self) -> tuple[float, int]:
        """Returns its FLOPs, and the memory that the process held before the experts were built."""
        for _ in range(self.repeats):
            rows, probs = self.rows.detach().requires_grad_(), self.probs.detach().requires_grad_()
            self.experts(rows, self.counts, probs)[0].backward(self.grad)
        return self.flops, self.memory_before


def main(argv: Sequence[str]) -> None:
    flags = parse_options(WorkloadFlags, "bench experts", __doc__, argv)
    work = workload_named(flags.model)
    cases = {
        "GroupedMLP": (work, True),
        "SequentialMLP": (work, False),
        "GroupedMLP, 2x tokens": (dataclasses.replace(work, length=2 * work.length), True),
        "GroupedMLP, 2x experts": (dataclasses.replace(work, experts=2 * work.experts), True),
    }
    with contextlib.ExitStack() as stack:
        teams = {
            name: stack.enter_context(Team(1, functools.partial(_Experts, case, flags.dtype, grouped)))
            for name, (case, grouped) in cases.items()
        }
        limit = stack.enter_context(Team(1, functools.partial(LargeMatmul, work, flags.dtype)))
        timings = alternate({team: team.time for team in (*teams.values(), limit)}, flags.rounds)
    limit_rate, base = limit.results[0] / timings[limit].best, teams["GroupedMLP"]
    memory = {team: max(team.peak_bytes - team.results[0][1], 1) for team in teams.values()}
    print(flags.heading(1, limit.threads))
    rows = [["", "ms/pass", "spread", "of the matmul rate", "time", "peak MiB", "memory"]]
    for name, team in teams.items():
        best = timings[team].best
        speed = f"{team.results[0][0] / best / limit_rate:.0%}", f"{best / timings[base].best:.2f}x"
        sizes = f"{memory[team] / 2**20:.0f}", f"{memory[team] / memory[base]:.2f}x"
        rows.append([name, f"{1000 * best / work.micro_batches:.1f}", timings[team].spread, *speed, *sizes])
    print_table(rows)
    print(f"one large matmul: {limit_rate / 1e9:.0f} GFLOP/s (spread {timings[limit].spread})")
    share = base.results[0][0] / timings[base].best / limit_rate
    flags.record([Figure("GroupedMLP: share of the matmul rate", share, least=0.7)])
