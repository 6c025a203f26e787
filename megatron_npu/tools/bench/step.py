"""Time a whole training step beside transformers' Qwen3MoeForCausalLM in the fastest of its settings."""

import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Literal

from megatron_npu.errors import ConfigError
from megatron_npu.options import option
from megatron_npu.tools.bench.measure import BenchFlags, Figure, LargeMatmul, alternate, parse_bench_flags, print_table
from megatron_npu.tools.bench.peers import fastest_setting
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import OurTrainer, PeerTrainer
from megatron_npu.tools.bench.workloads import MODEL_HELP, workload_named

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


def main(argv: Sequence[str]) -> None:
    flags = parse_bench_flags(StepFlags, "step", __doc__, argv)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("this benchmark compares with transformers; run `pip install 'transformers>=5'`")
    work = workload_named(flags.model)

    def peer_team(setting: tuple[str, bool]) -> Team:
        return Team(flags.ranks, functools.partial(PeerTrainer, work, flags.dtype, *setting))

    setting = fastest_setting("transformers", PEER_SETTINGS, flags.peer_settings, peer_team, work)
    with (
        Team(flags.ranks, functools.partial(OurTrainer, work, flags.dtype)) as ours,
        peer_team(PEER_SETTINGS[setting]) as peer,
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
    lead, memory_share = timings[peer].best / timings[ours].best, ours.peak_bytes / peer.peak_bytes
    print(f"speed over transformers: {lead:.2f}x")
    print(f"peak memory over transformers: {memory_share:.2f}x")
    name, is_alone = "step, 1 rank" if flags.ranks == 1 else f"step, {flags.ranks} ranks", flags.ranks == 1
    flags.record(
        [
            Figure(f"{name}: speed over transformers", lead, least=1.35 if is_alone else 1.25),
            Figure(f"{name}: share of the matmul rate", flops / timings[ours].best / limit_rate, least=0.75),
            Figure(f"{name}: peak memory over transformers", memory_share, most=0.85 if is_alone else 0.6),
        ]
    )
