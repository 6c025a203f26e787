"""Time one MoE layer, forward and backward, with and without --moe-alltoall-overlap-comm."""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.runtime.rng import model_parallel_cuda_manual_seed
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.errors import ConfigError
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench import slow_link, timeline
from megatron_npu.tools.bench.experts import moe_config
from megatron_npu.tools.bench.measure import BenchFlags, Figure, Timing, alternate, print_table
from megatron_npu.tools.bench.paired_layers import CPU_LAYERS, WAYS, PairedLayers, Way
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload, workload_named

_CPU_LAYER = Workload(experts=16, expert_width=1024, length=2048, micro_batch=1)


@dataclasses.dataclass
class OverlapFlags(BenchFlags):
    model: Literal["qwen3-30b-a3b", "tiny"] | None = option(None, "Default: qwen3-30b-a3b, or a small layer on a CPU.")
    ranks: int = option(2, "Expert-parallel ranks.", least=2)
    moe_overlap_groups: int | None = option(None, "As for `pretrain`.", least=1)
    zero_memory: bool = option(False, "Instead, time each level of --moe-zero-memory against full recompute.")
    paired: bool = option(False, "Instead, time --moe-fb-overlap on whole layers with narrow experts.")
    timeline: str | None = option(
        None, "Instead, trace a pass with and without the overlap on a CPU, and draw both into this image.", path=True
    )


@dataclasses.dataclass(frozen=True)
class Case:
    dispatcher: str = "alltoall"
    shared: bool = False
    overlap: bool = True
    zero_memory: Literal["disable", "level0", "level1"] = "disable"
    recompute: bool = False


class _Layers:
    """One rank's layer for each case, all on the same weights and tokens."""

    def __init__(self, work: Workload, flags: OverlapFlags) -> None:
        parallel_state.initialize_model_parallel(expert_model_parallel_size=flags.ranks)
        device.keep_freed_memory()  # as training does
        torch.manual_seed(dist.get_rank())
        self.work, self.flags = work, flags
        shape = (2, work.length, work.micro_batch, work.hidden)
        self.tokens, self.grad = torch.randn(shape, dtype=flags.dtype, device=device.current_device())
        self.layers: dict[Case, DistributedDataParallel] = {}

    def _build(self, case: Case) -> DistributedDataParallel:
        features = FeatureConfig(
            gemm_gradient_accumulation_fusion=True,
            moe_alltoall_overlap_comm=case.overlap,
            moe_overlap_groups=self.flags.moe_overlap_groups if case.overlap else None,
            moe_permutation_async_comm=True,
            moe_zero_memory=case.zero_memory,
            n_shared_experts=int(case.shared),
        )
        settings = {"moe_token_dispatcher_type": case.dispatcher, "moe_layer_recompute": case.recompute}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*turns on --moe-shared-expert-overlap")
            layout = {"expert_model_parallel_size": self.flags.ranks, "moe_grouped_gemm": True}
            config = moe_config(self.work, self.flags.dtype, features, **layout, **settings)
        model_parallel_cuda_manual_seed(0)
        return DistributedDataParallel(config, DistributedDataParallelConfig(), MoELayer(config))

    def step(self, case: Case) -> None:
        if case not in self.layers:
            self.layers[case] = self._build(case)
        output, _ = self.layers[case](self.tokens.detach().requires_grad_())
        with torch.profiler.record_function(timeline.BACKWARD):
            output.backward(self.grad)

    def forget(self) -> None:
        self.layers.clear()

    def trace(self, case: Case) -> timeline.Trace:
        return timeline.record(functools.partial(self.step, case))


class _Bench:
    def __init__(self, team: Team, link: slow_link.Link | None, flags: OverlapFlags) -> None:
        self.team, self.link, self.flags = team, link, flags

    def _time(self, case: Case | Way, is_slow: bool, method: str = "step") -> float:
        if self.link is not None:
            self.link.set_slow(is_slow)
        return self.team.time(method, case)

    def compare(self, sides: dict[Any, tuple[Case | Way, bool]]) -> dict[Any, Timing]:
        timers = {name: functools.partial(self._time, *side) for name, side in sides.items()}
        timings = alternate(timers, self.flags.rounds)
        self.team.time("forget")
        return timings

    def hidden_share(self) -> None:
        slow_columns = ["off, slow", "on, slow", "hidden", "net"] if self.link else []
        rows = [["seconds (spread)", "off", "on", "on/off", *slow_columns]]
        figures = []
        for base in (Case(name, shared) for name in ("alltoall", "alltoall_seq") for shared in (False, True)):
            sides = [(on, slow) for slow in ((False, True) if self.link else (False,)) for on in (False, True)]
            times = self.compare({(on, slow): (dataclasses.replace(base, overlap=on), slow) for on, slow in sides})
            off, on, *slow = (timing.best for timing in times.values())
            cells = [_cell(timing) for timing in times.values()]
            name = base.dispatcher + (", shared expert" if base.shared else "")
            # `net` gives the overlap no credit for what it gains on the plain link, where smaller pieces fit the cache.
            hidden = [1 - (slow[1] - fast) / (slow[0] - off) for fast in (off, on) if slow]
            rows.append([name, *cells[:2], f"{on / off:.2f}x", *cells[2:], *(f"{share:.0%}" for share in hidden)])
            if hidden:
                figures.append(Figure(f"overlap, {name}: share hidden", hidden[0], least=0.85 if base.shared else 0.75))
            else:
                figures.append(Figure(f"overlap, {name}: time on over off", on / off, most=1.05))
        print_table(rows)
        self.flags.record(figures)

    def paired_share(self) -> None:
        speeds = (False, True) if self.link else (False,)
        times = self.compare({(way, slow): (way, slow) for slow in speeds for way in WAYS})
        best = {side: timing.best for side, timing in times.items()}
        rows = [["seconds (spread)", "plain", "over overlap", *(["slow", "hidden", "net"] if self.link else [])]]
        figures = []
        for way in WAYS:
            cost = best[way, False] / best["overlap", False]
            rows.append([way, _cell(times[way, False]), f"{cost:.2f}x"])
            if way == "paired":
                figures.append(Figure("paired passes: time over the overlap's, plain link", cost, most=1.05))
            if self.link:
                on_the_link = best["off", True] - best["off", False]
                hidden = [1 - (best[way, True] - best[base, False]) / on_the_link for base in ("off", way)]
                rows[-1] += [_cell(times[way, True]), *(f"{share:.0%}" for share in hidden)]
                if way == "paired":
                    figures.append(Figure("paired passes: share hidden", hidden[0], least=0.85))
        print_table(rows)
        self.flags.record(figures)

    def zero_memory(self) -> None:
        cases = {
            "keep everything": Case(),
            "level0": Case(zero_memory="level0"),
            "level1": Case(zero_memory="level1"),
            "recompute the layer": Case(recompute=True),
        }
        times = self.compare({name: (case, False) for name, case in cases.items()})
        slowest = times["recompute the layer"].best
        rows = [[name, _cell(timing), f"{timing.best / slowest:.2f}x"] for name, timing in times.items()]
        print_table([["", "seconds (spread)", "over recompute"], *rows])
        levels = {level: times[level].best / slowest for level in ("level0", "level1")}
        self.flags.record([Figure(f"{level}: time over recompute", ratio, most=1) for level, ratio in levels.items()])

    def draw(self, path: str) -> None:
        traces = {}
        for title, case in {"overlap off": Case(overlap=False), "overlap on": Case()}.items():
            for _ in range(3):  # the first passes warm up the layer and the profiler
                self._time(case, True, "trace")
            traces[title] = self.team.results[0]
        timeline.draw(traces, path)
        print(f"wrote {path}")


def _cell(timing: Timing) -> str:
    return f"{timing.best:.3f} ({timing.spread})"


def _builder(flags: OverlapFlags) -> Callable[[], Any]:
    named = workload_named(flags.model) if flags.model or device.is_accelerator() else None
    if flags.paired:
        return functools.partial(PairedLayers, named or CPU_LAYERS, flags.dtype, flags.ranks, flags.moe_overlap_groups)
    return functools.partial(_Layers, named or _CPU_LAYER, flags)


def main(argv: Sequence[str]) -> None:
    flags = parse_options(OverlapFlags, "bench overlap", __doc__, argv)
    if flags.timeline and (device.is_accelerator() or importlib.util.find_spec("matplotlib") is None):
        raise ConfigError(
            "--timeline reads a CPU trace and needs matplotlib; install it, and set MEGATRON_NPU_DEVICE=cpu"
        )
    if flags.paired and (flags.timeline or flags.zero_memory):
        raise ConfigError("--paired cannot be combined with --timeline or --zero-memory; run them one by one")
    link = None if flags.zero_memory else slow_link.link_or_rerun(["bench", "overlap", *argv])

    with Team(flags.ranks, _builder(flags), threads=1) as team:
        bench = _Bench(team, link, flags)
        if flags.timeline:
            return bench.draw(flags.timeline)
        print(flags.heading(flags.ranks, team.threads) + ("; the slow link is 1 Gbit/s" if link else ""), flush=True)
        if flags.paired:
            return bench.paired_share()
        return bench.zero_memory() if flags.zero_memory else bench.hidden_share()
