"""Time a whole training step beside transformers' Qwen3MoeForCausalLM in the fastest of its settings."""

import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Literal

from megatron_npu.errors import ConfigError
from megatron_npu.options import option
from megatron_npu.tools.bench.measure import BenchFlags, LargeMatmul, alternate, parse_bench_flags, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import OurTrainer, PeerTrainer
from megatron_npu.tools.bench.workloads import MODEL_HELP, Workload, workload_named

PEER_SETTINGS = {
    "grouped_mm": ("grouped_mm", False),
    "grouped_mm-compiled": ("grouped_mm", True),
    "eager": ("eager", False),
    "eager-compiled": ("eager", True),
}


@dataclasses.dataclass
class StepFlags(BenchFlags):
    model: Literal["reference", "qwen3-30b-a3b", "tiny"] | None = option(None, MODEL_HELP)
    ranks: Literal[1, 2, 4] = option(1, "Ranks that share the step: ours by EP, the peer by DDP.")
    peer_settings: list[str] = option(list(PEER_SETTINGS), "The settings of transformers to choose the fastest from.")


def _peer(flags: StepFlags, work: Workload, setting: str) -> Team:
    return Team(flags.ranks, functools.partial(PeerTrainer, work, flags.dtype, *PEER_SETTINGS[setting]))


def _fastest_peer_setting(flags: StepFlags, work: Workload) -> str:
    if unknown := set(flags.peer_settings).difference(PEER_SETTINGS):
        raise ConfigError(f"--peer-settings has {', '.join(unknown)}; choose among {', '.join(PEER_SETTINGS)}")
    if len(flags.peer_settings) == 1:
        return flags.peer_settings[0]
    seconds = {}
    for setting in flags.peer_settings:
        with _peer(flags, work, setting) as peer:
            try:
                seconds[setting] = alternate({setting: peer.time}, 2)[setting].best
                print(f"transformers, {setting}: {work.tokens_per_step / seconds[setting]:.0f} tokens/s", flush=True)
            except (RuntimeError, EOFError) as error:
                print(
                    f"transformers, {setting}: does not run here ({str(error).strip().splitlines()[-1:]})", flush=True
                )
    if not seconds:
        raise ConfigError("transformers runs in none of its settings; install a version of 5 or later that fits torch")
    return min(seconds, key=seconds.__getitem__)


def main(argv: Sequence[str]) -> None:
    flags = parse_bench_flags(StepFlags, "step", __doc__, argv)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("this benchmark compares with transformers; run `pip install 'transformers>=5'`")
    work = workload_named(flags.model)
    setting = _fastest_peer_setting(flags, work)
    with (
        Team(flags.ranks, functools.partial(OurTrainer, work, flags.dtype)) as ours,
        _peer(flags, work, setting) as peer,
        Team(flags.ranks, functools.partial(LargeMatmul, flags.dtype)) as limit,
    ):
        teams = {"megatron_npu": ours, f"transformers, {setting}": peer}
        timings = alternate({team: team.time for team in (ours, peer, limit)}, flags.rounds)
    flops, limit_rate = ours.results[0], sum(limit.results) / timings[limit].best
    print(flags.heading(flags.ranks, ours.threads))
    rows = [["", "s/step", "spread", "tokens/s", "of the matmul rate", "peak MiB per rank"]]
    for name, team in teams.items():
        best, memory = timings[team].best, f"{team.peak_bytes / 2**20:.0f}"
        speed = f"{work.tokens_per_step / best:.0f}", f"{flops / best / limit_rate:.0%}"
        rows.append([name, f"{best:.3f}", timings[team].spread, *speed, memory])
    print_table(rows)
    print(f"one large matmul: {limit_rate / 1e9:.0f} GFLOP/s (spread {timings[limit].spread})")
    print(f"speed over transformers: {timings[peer].best / timings[ours].best:.2f}x")
    print(f"peak memory over transformers: {ours.peak_bytes / peer.peak_bytes:.2f}x")
