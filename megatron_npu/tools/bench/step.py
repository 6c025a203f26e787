"""Time a whole training step beside the fastest of the peers that are installed, and show where its time goes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from megatron_npu.core import device
from megatron_npu.installation import version_of
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.breakdown import profile_step
from megatron_npu.tools.bench.launches import count_step
from megatron_npu.tools.bench.measure import BenchFlags, Figure, LargeMatmul, alternate
from megatron_npu.tools.bench.peer_models import PEER_MODELS
from megatron_npu.tools.bench.peer_trainer import Peer, PeerTrainer
from megatron_npu.tools.bench.peers import Outcome, check_settings, fit_together, try_alone
from megatron_npu.tools.bench.step_report import Measurements, report
from megatron_npu.tools.bench.team import Team, last_line
from megatron_npu.tools.bench.trainers import OurTrainer
from megatron_npu.tools.bench.workloads import WORKLOADS


@dataclasses.dataclass
class StepFlags(BenchFlags):
    model: Literal["reference", "share", "whole", "qwen3-30b-a3b", "tiny"] | None = option(
        None, "Default: reference on a CPU, and else share and whole. qwen3-30b-a3b is the same as whole."
    )
    ranks: Literal[1, 2, 4] = option(1, "The number of ranks. We use them for EP, and the peers for DP.")
    peer_settings: list[str] | None = option(
        None, f"The peers to choose the fastest from: {', '.join(PEER_MODELS)}. Default: those that suit the device."
    )


def installed_peers(flags: StepFlags) -> Iterator[Peer]:
    settings = flags.peer_settings or [name for name, m in PEER_MODELS.items() if device.device_type() in m.default_on]
    check_settings(PEER_MODELS, settings)
    for package in dict.fromkeys(PEER_MODELS[setting].package for setting in settings):
        version = version_of(package)
        print(f"{package} {version}" if version else f"{package}: skipped, since it is not installed")
        for setting in (setting for setting in settings if version and PEER_MODELS[setting].package == package):
            if flags.dtype == torch.float32:
                yield Peer(setting, "fp32")
            else:
                yield from (Peer(setting, "fp32 masters"), Peer(setting, "pure bf16"))


def measure(flags: StepFlags, model: str, peers: Sequence[Peer]) -> Measurements:
    work = WORKLOADS[model]

    def start(peer: Peer) -> Team:
        return Team(flags.ranks, functools.partial(PeerTrainer, work, peer))

    rounds = flags.rounds if device.is_accelerator() else min(flags.rounds, 2)  # a CPU's step takes seconds
    tried = {peer: try_alone(str(peer), functools.partial(start, peer), work.tokens_per_step, rounds) for peer in peers}
    outcomes = {peer: outcome for peer, outcome in tried.items() if outcome}
    equals = [peer for peer in outcomes if peer.precision != "pure bf16"]
    rival = min(equals, key=lambda peer: outcomes[peer].timing.best, default=None)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Team(flags.ranks, functools.partial(OurTrainer, work, flags.dtype)))
        limit = stack.enter_context(Team(flags.ranks, functools.partial(LargeMatmul, work, flags.dtype)))
        ours.warm_up()
        ours.time()  # which gives its peak
        beside = {}
        if rival and fit_together(ours.peak_bytes, outcomes[rival].peak_bytes):
            beside[rival] = stack.enter_context(start(rival))
            beside[rival].warm_up()
        timings = alternate({team: team.time for team in (ours, *beside.values(), limit)}, flags.rounds)
        outcomes |= {peer: Outcome(timings[team], team.peak_bytes) for peer, team in beside.items()}
        own, rate = Outcome(timings[ours], ours.peak_bytes), sum(limit.results) / timings[limit].best
        found = Measurements(own, outcomes, rival, bool(beside), ours.threads, ours.results[0], rate)
        ours.time(count_step)
        found.launches = ours.results[0]
        try:
            ours.time(profile_step)
            found.breakdown = ours.results[0]
        except RuntimeError as error:
            print(f"no profile, since it fails here: {last_line(error)}")
    return found


def main(argv: Sequence[str]) -> None:
    flags = parse_options(StepFlags, "bench step", __doc__, argv)
    peers, figures = list(installed_peers(flags)), list[Figure]()
    for model in [flags.model] if flags.model else ["share", "whole"] if device.is_accelerator() else ["reference"]:
        figures += report(flags, model, flags.ranks, measure(flags, model, peers))
        flags.record(figures)
