"""Time packed SFT and LoRA on records of uneven length, beside transformers and peft with padded batches."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import torch

from megatron_npu.core import device
from megatron_npu.errors import ConfigError
from megatron_npu.installation import version_of
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, figure_rows, print_table
from megatron_npu.tools.bench.peer_models import PEER_MODELS
from megatron_npu.tools.bench.peer_trainer import Peer
from megatron_npu.tools.bench.peers import Outcome, check_settings, fit_together, try_alone
from megatron_npu.tools.bench.records import count_targets, step_records, transformers_batches
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.tuners import OurTuner, PeerTuner, TuningPeer
from megatron_npu.tools.bench.workloads import Workload, workload_named

SETTINGS = {name: model for name, model in PEER_MODELS.items() if model.package == "transformers"}
_PACKAGES = {"sft": "transformers", "lora": "peft"}


@dataclasses.dataclass
class TuneFlags(WorkloadFlags):
    only: Literal["sft", "lora"] | None = option(None, "Run one of the two comparisons. Default: both.")
    peer_settings: list[str] | None = option(
        None, f"The settings to choose the fastest from: {', '.join(SETTINGS)}. Default: those that suit the device."
    )
    peer_batch_sizes: list[int] = option([2, 4, 8], "The records in a peer's batch, to choose the fastest from.")


def _start(work: Workload, peer: TuningPeer) -> Team:
    return Team(1, functools.partial(PeerTuner, work, peer))


def _fastest_padded(outcomes: dict[TuningPeer, Outcome]) -> TuningPeer | None:
    return min((peer for peer in outcomes if peer.batch_size), key=lambda p: outcomes[p].timing.best, default=None)


def _default_settings() -> list[str]:
    """On a CPU, compiling for each batch's shape takes many minutes and has not made the peer faster."""
    suited = [name for name, model in SETTINGS.items() if device.device_type() in model.default_on]
    return [name for name in suited if device.is_accelerator() or "compiled" not in name]


def _try_peers(flags: TuneFlags, work: Workload, lora: bool) -> dict[TuningPeer, Outcome]:
    """Times each setting. The first that runs chooses the batch size for the others, and also runs on packed rows."""
    outcomes, targets = dict[TuningPeer, Outcome](), count_targets(step_records(work))
    rounds = flags.rounds if device.is_accelerator() else min(flags.rounds, 2)  # a CPU's step takes seconds
    for name in flags.peer_settings or _default_settings():
        peer, best = Peer(name, "fp32" if flags.dtype == torch.float32 else "fp32 masters"), _fastest_padded(outcomes)
        for size in [best.batch_size] if best else [*flags.peer_batch_sizes, None]:
            setting = TuningPeer(peer, lora, size)
            if outcome := try_alone(str(setting), functools.partial(_start, work, setting), targets, rounds):
                outcomes[setting] = outcome
    return outcomes


def _print_times(work: Workload, ours: Outcome, peers: dict[TuningPeer, Outcome]) -> None:
    records = step_records(work)
    targets, tokens = count_targets(records), sum(len(record.ids) for record in records)
    print(f"a step has {len(records)} records and {tokens} tokens, of which {targets} take loss")
    sides = [("megatron_npu, packed", ours, work.tokens_per_step)]
    for peer, outcome in sorted(peers.items(), key=lambda item: item[1].timing.best):
        positions = sum(batch["input_ids"].numel() for batch in transformers_batches(work, peer.batch_size))
        sides.append((str(peer), outcome, positions))
    rows = [["", "padding", "s/step", "spread", "loss tokens/s", "peak MiB", "our speed"]]
    for name, outcome, positions in sides:
        best, memory = outcome.timing.best, f"{outcome.peak_bytes / 2**20:.0f}"
        speed = f"{best:.3f}", outcome.timing.spread, f"{targets / best:.0f}"
        rows.append([name, f"{1 - tokens / positions:.0%}", *speed, memory, f"{best / ours.timing.best:.2f}x"])
    print_table(rows)


def _compare(flags: TuneFlags, work: Workload, kind: str) -> list[Figure]:
    peers = _try_peers(flags, work, kind == "lora")
    if (rival := _fastest_padded(peers)) is None:
        raise ConfigError(f"{_PACKAGES[kind]} runs in none of its settings, for the reasons above; upgrade it")
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Team(1, functools.partial(OurTuner, work, flags.dtype, kind == "lora")))
        ours.warm_up()
        ours.time()  # which gives its peak
        beside = {}
        if fit_together(ours.peak_bytes, peers[rival].peak_bytes):
            beside[rival] = stack.enter_context(_start(work, rival))
            beside[rival].warm_up()
        timings = alternate({team: team.time for team in (ours, *beside.values())}, flags.rounds)
        peers |= {peer: Outcome(timings[team], team.peak_bytes) for peer, team in beside.items()}
        own = Outcome(timings[ours], ours.peak_bytes)
        for team in timings:
            team.time("trained_parameters")
    print(f"\n{kind}: {flags.heading(1, ours.threads)}")
    _print_times(work, own, peers)
    print("trained parameters: " + ", and the peer ".join(f"{team.results[0]:,}" for team in timings))
    if beside:
        print(f"we took turns with {rival}; the others ran alone, beforehand\n", flush=True)
    else:
        print(f"every side ran alone, since we and {rival} do not fit in the memory together\n", flush=True)
    speed = peers[rival].timing.best / own.timing.best
    if kind == "sft":
        return [Figure("packed SFT: speed over transformers, padded", speed, least=1.5)]
    return [
        Figure("packed LoRA: speed over peft, padded", speed, least=1.3),
        Figure("packed LoRA: peak memory over peft, padded", own.peak_bytes / peers[rival].peak_bytes, most=0.8),
    ]


def main(argv: Sequence[str]) -> None:
    flags = parse_options(TuneFlags, "bench tune", __doc__, argv)
    check_settings(SETTINGS, flags.peer_settings or [])
    if min(flags.peer_batch_sizes) < 1:
        raise ConfigError(f"--peer-batch-sizes has {min(flags.peer_batch_sizes)}; use 1 or more")
    if not version_of("transformers"):
        raise ConfigError("this benchmark runs a transformers model; run `pip install 'megatron-npu[hf]'`")
    if flags.only == "lora" and not version_of("peft"):
        raise ConfigError("--only lora compares with peft; run `pip install peft`")
    figures = list[Figure]()
    for kind in [flags.only] if flags.only else _PACKAGES:
        package = _PACKAGES[kind]
        version = version_of(package)
        print(f"{package} {version}" if version else f"{package}: skipped, since it is not installed", flush=True)
        if version:
            figures += _compare(flags, workload_named(flags.model), kind)
            flags.record(figures)
    print("the targets are for the reference model on a CPU")
    print_table(figure_rows(figures))
