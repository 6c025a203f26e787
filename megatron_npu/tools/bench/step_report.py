"""What `bench step` prints: the times, where our step's time goes, and the figures beside their targets."""

import dataclasses
import re

import torch

from megatron_npu.core import device
from megatron_npu.tools.bench.breakdown import ATTENTION, IDLE, MATMUL, Breakdown
from megatron_npu.tools.bench.launches import Launches
from megatron_npu.tools.bench.measure import BenchFlags, Figure, figure_rows, print_table
from megatron_npu.tools.bench.peer_models import PEER_MODELS
from megatron_npu.tools.bench.peer_trainer import Peer
from megatron_npu.tools.bench.peers import Outcome
from megatron_npu.tools.bench.workloads import WORKLOADS

# For one H100 or H200: the least share of the busy time in matmuls and attention, and the most idle time.
_GPU_TARGETS = {"share": (0.8, 0.03), "whole": (0.65, 0.05), "qwen3-30b-a3b": (0.65, 0.05)}


@dataclasses.dataclass
class Measurements:
    ours: Outcome
    peers: dict[Peer, Outcome]
    rival: Peer | None  # the fastest of those that do the same work as we do
    took_turns: bool
    threads: int
    flops: float
    matmul_rate: float
    breakdown: Breakdown | None = None
    launches: dict[str, Launches] = dataclasses.field(default_factory=dict)


def _print_times(flags: BenchFlags, model: str, ranks: int, found: Measurements) -> None:
    print(f"\n{model}: {flags.heading(ranks, found.threads)}")
    rows = [["", "s/step", "spread", "tokens/s", "of the matmul rate", "peak MiB per rank", "our speed"]]
    own = "megatron_npu, fp32" + " masters" * (flags.dtype != torch.float32)
    for name, outcome in [(own, found.ours), *sorted(found.peers.items(), key=lambda item: item[1].timing.best)]:
        best, memory = outcome.timing.best, f"{outcome.peak_bytes / 2**20:.0f}"
        speed = f"{WORKLOADS[model].tokens_per_step / best:.0f}", f"{found.flops / best / found.matmul_rate:.0%}"
        lead = f"{best / found.ours.timing.best:.2f}x"
        rows.append([str(name), f"{best:.3f}", outcome.timing.spread, *speed, memory, lead])
    print_table(rows)
    print(f"one large matmul: {found.matmul_rate / 1e9:.0f} GFLOP/s")
    if found.rival is None:
        print("no peer ran with fp32 weights, so there is nothing to compare with")
    elif found.took_turns:
        print(f"we took turns with {found.rival}; any other peer ran alone, beforehand")
    else:
        print(f"every side ran alone, since we and {found.rival} do not fit in the memory together")


def _print_breakdown(breakdown: Breakdown) -> None:
    step = sum(breakdown.seconds.values())
    rows = [*breakdown.seconds.items()]
    rows += [(f"of the rest, {calls} x {_short_name(name)}", seconds) for name, seconds, calls in breakdown.largest]
    print()
    print_table(
        [
            ["one profiled step of ours, on the first rank", "ms", "share"],
            *([name, f"{1e3 * seconds:.1f}", f"{seconds / step:.1%}"] for name, seconds in rows),
        ]
    )


def _print_launches(launches: dict[str, Launches]) -> None:
    waits = "host syncs" if device.is_accelerator() else "values read by Python"  # a CPU has nothing to wait for
    rows = ([name, *(f"{count:g}" for count in counts)] for name, counts in launches.items())
    print()
    print_table([["one counted step of ours, on the first rank", "launches", waits], *rows])


def _short_name(kernel: str) -> str:
    return re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel)[:90]


def figures_of(model: str, ranks: int, found: Measurements) -> list[Figure]:
    """The ratios, with a GPU's targets for its two workloads, and a CPU's for the others."""
    is_large, best, figures = model in _GPU_TARGETS, found.ours.timing.best, []
    name = f"step{f' ({model})' if is_large else ''}, {ranks} rank{'s' * (ranks > 1)}"
    speed, memory = (1.3, 0.85) if is_large else (1.35, 0.85) if ranks == 1 else (1.25, 0.6)
    if found.rival:
        peer, package = found.peers[found.rival], PEER_MODELS[found.rival.setting].package
        memory_share = found.ours.peak_bytes / max(peer.peak_bytes, 1)
        figures.append(Figure(f"{name}: speed over {package}", peer.timing.best / best, least=speed))
        figures.append(Figure(f"{name}: peak memory over {package}", memory_share, most=memory))
    if not is_large:
        figures.append(Figure(f"{name}: share of the matmul rate", found.flops / best / found.matmul_rate, least=0.75))
    elif found.breakdown:
        (useful, idle), seconds = _GPU_TARGETS[model], found.breakdown.seconds
        step = sum(seconds.values())
        share = (seconds[MATMUL] + seconds[ATTENTION]) / (step - seconds[IDLE])
        figures.append(Figure(f"{name}: busy time in matmul and attention", share, least=useful))
        figures.append(Figure(f"{name}: idle share of the step", seconds[IDLE] / step, most=idle))
    return figures


def report(flags: BenchFlags, model: str, ranks: int, found: Measurements) -> list[Figure]:
    _print_times(flags, model, ranks, found)
    if found.breakdown:
        _print_breakdown(found.breakdown)
    _print_launches(found.launches)
    print(f"\nthe targets are for {'one H100 or H200' if model in _GPU_TARGETS else 'the reference model on a CPU'}")
    print_table(figure_rows(figures := figures_of(model, ranks, found)))
    print()
    return figures
