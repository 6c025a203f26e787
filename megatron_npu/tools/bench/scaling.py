"""Time a training step with ten times the sequence length, the experts or the micro-batches."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch

from megatron_npu.core import device
from megatron_npu.options import parse_options
from megatron_npu.tools.bench.lone_blocks import DeltaNetPass, WindowedLayerPass
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import OurTrainer
from megatron_npu.tools.bench.workloads import Workload, workload_named


class _Trainer:
    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        self.memory_before = device.peak_memory_bytes()
        self.trainer = OurTrainer(work, dtype)
        self.parameters = sum(param.numel() for param in self.trainer.engine.model[0].parameters())

    def step(self) -> tuple[float, int, int]:
        """Returns its FLOPs, the parameters, and the most memory that the run has added."""
        return self.trainer.step(), self.parameters, device.peak_memory_bytes() - self.memory_before


def main(argv: Sequence[str]) -> None:
    flags = parse_options(WorkloadFlags, "bench scaling", __doc__, argv)
    work = workload_named(flags.model)
    # Small enough that each can grow tenfold on one device.
    base = dataclasses.replace(work, layers=1, micro_batches=1, experts=max(work.experts // 4, 2 * work.topk))
    cases = {
        "base": base,
        "10x sequence length": dataclasses.replace(base, length=10 * base.length),
        "10x experts": dataclasses.replace(base, experts=10 * base.experts),
        "10x micro-batches": dataclasses.replace(base, micro_batches=10),
    }
    figures = _compare(_Trainer, cases, flags)
    for name, side in {"windowed layer": WindowedLayerPass, "DeltaNet": DeltaNetPass}.items():
        lengths = {f"{name} alone": base, f"{name}, 10x sequence length": cases["10x sequence length"]}
        figures += _compare(side, lengths, flags, is_linear=True)
    flags.record(figures)


def _compare(side: type, cases: dict[str, Workload], flags: WorkloadFlags, is_linear: bool = False) -> list[Figure]:
    """Prints each case relative to the first. With `is_linear`, the target follows the tokens instead of the FLOPs."""
    base = next(iter(cases))
    with contextlib.ExitStack() as stack:
        teams = {
            name: stack.enter_context(Team(1, functools.partial(side, case, flags.dtype)))
            for name, case in cases.items()
        }
        timings = alternate({name: team.time for name, team in teams.items()}, flags.rounds)
    print(flags.heading(1, teams[base].threads))
    rows, figures = [["", "s/step", "spread", "time", "FLOPs", "parameters", "memory"]], []
    for name, team in teams.items():
        time = timings[name].best / timings[base].best
        flops, parameters, memory = (a / max(b, 1) for a, b in zip(*team.results, *teams[base].results, strict=True))
        ratios = (f"{ratio:.2f}x" for ratio in (time, flops, parameters, memory))
        rows.append([name, f"{timings[name].best:.3f}", timings[name].spread, *ratios])
        if name != base and is_linear:
            figures += [Figure(f"{name}: time", time, most=12), Figure(f"{name}: memory", memory, most=12)]
        elif name != base:
            figures.append(Figure(f"{name}: time over FLOPs or parameters", time / max(flops, parameters), most=1))
    print_table(rows)
    return figures
