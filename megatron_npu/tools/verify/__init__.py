"""`megatron-npu verify`: shrinks a launch, and compares its training with a plain serial run's."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence

import numpy as np

from megatron_npu.core.device import DEVICE_VARIABLE
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import FlagParser, option, value_problems
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import Finding, compare
from megatron_npu.tools.verify.quantized import compare_quantized, quantized
from megatron_npu.tools.verify.ranks import RankFailure, run_forked
from megatron_npu.tools.verify.record import Record, record_training, start_amid_training
from megatron_npu.tools.verify.shrink import MOST_RANKS, STEPS, Shrunk, shrink
from megatron_npu.tools.verify.slopes import check_slopes
from megatron_npu.training.arguments import inert_flags, topology_from_args

MISMATCH_STATUS = 1


@dataclasses.dataclass
class VerifyFlags:
    world_size: int | None = option(None, "Ranks of the real launch. Default: two replicas of its layout.", least=1)
    timeout_seconds: float = option(300, "How long one of the runs may take.", above=0, most=86400)
    slope_check: bool = option(True, "Skip the check of slopes, for a --spec whose gradient is not that of its loss.")
    show_flags: bool = option(False, "Print the flags of each shrunken run.")

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))


def _say(label: str, text: str) -> None:
    print(f"{label + ':':<14}{text}", flush=True)


def _describe_layout(launch: Launch) -> str:
    args = launch.checked()
    layout = topology_from_args(args)
    sizes = {"TP": layout.tp, "PP": layout.pp, "CP": layout.cp, "DP": layout.dp}
    sizes |= {"EP": layout.ep, "expert-TP": layout.etp, "expert-DP": layout.edp} if args.num_moe_experts else {}
    sizes["virtual-stages"] = args.virtual_pipeline_model_parallel_size or 1
    used = " ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "no parallelism"
    used += " under DualPipeV" * bool(args.schedules_method)
    return f"{layout.world_size} ranks, {used}; {args.num_layers} layers, {args.num_microbatches} micro-batches"


def _fault_among(findings: list[Finding]) -> str | None:
    if not (differing := [finding for finding in findings if finding.differs]):
        return None
    first = differing[0]
    alike = len({each.name for each in differing if (each.kind, each.step) == (first.kind, first.step)}) - 1
    return str(first) + (f" (and {alike} more)" if alike else "")


class _Verification:
    def __init__(self, flags: VerifyFlags, shrunk: Shrunk, seed: int) -> None:
        self.flags, self.shrunk, self.seed = flags, shrunk, seed
        self._serial: dict[int, Record] = {}

    def _train(self, launch: Launch, seed: int) -> list[Record]:
        work = functools.partial(record_training, launch.changed(seed=seed), start_amid_training)
        return run_forked(launch.world_size or 1, work, self.flags.timeout_seconds)

    def _compare(self, launch: Launch, seed: int) -> tuple[list[Finding], bool]:
        """Also whether tokens went to other experts, no later than in the step of the first difference."""
        if seed not in self._serial:
            (self._serial[seed],) = self._train(self.shrunk.serial, seed)
        serial, records = self._serial[seed], self._train(launch, seed)
        findings = list(compare(records, serial))
        step = next((finding.step for finding in findings if finding.differs), 0)
        steps = zip(records[0].steps[:step], serial.steps, strict=False)
        return findings, any(not np.array_equal(ours.expert_load, plain.expert_load) for ours, plain in steps)  # type: ignore[arg-type]

    def first_difference(self, launch: Launch) -> str | None:
        _say("layout", _describe_layout(launch))
        if self.flags.show_flags:
            _say("  flags", str(launch))
        findings, was_rerouted = self._compare(launch, self.seed)
        if was_rerouted:
            _say("  again", "some tokens chose other experts, as a tie in rounding would cause; trying another seed")
            findings, _ = self._compare(launch, self.seed ^ 1)
        if fault := _fault_among(findings):
            return fault
        worst = {finding.kind: finding.error for finding in sorted(findings, key=lambda finding: finding.error)}
        tensors = len({finding.name for finding in findings if finding.kind == "gradient"})
        errors = f"losses and norm {worst['figure']:.0e}, {tensors} gradients {worst['gradient']:.0e}"
        _say("  agrees", f"over {STEPS} steps; largest relative errors: {errors}, updates {worst['update']:.0e}")
        return None

    def first_quantized_difference(self, fp8: str) -> str | None:
        serial = functools.cache(lambda seed: self._train(quantized(self.shrunk.serial, fp8), seed)[0])
        for launch in self.shrunk.layouts:
            for seed in (self.seed, self.seed ^ 1):  # a value that rounds the other way may send a token elsewhere
                findings = list(compare_quantized(self._train(quantized(launch, fp8), seed), serial(seed)))
                if not _fault_among(findings):
                    break
            if fault := _fault_among(findings):
                return fault
            worst = max(finding.error for finding in findings)
            _say("MXFP8", f"a step agrees with one rank's in MXFP8; the largest relative error is {worst:.0e}")
        return None

    def first_wrong_slope(self) -> str | None:
        (findings,) = run_forked(1, functools.partial(check_slopes, self.shrunk.shallow), self.flags.timeout_seconds)
        if not (fault := _fault_among(findings)):
            worst, kinds = max(finding.error for finding in findings), len({finding.name for finding in findings})
            _say("slopes", f"the gradients of {kinds} kinds of weight are the loss's own, within {worst:.0e}")
        return fault


def _first_fault(flags: VerifyFlags, launch: Launch) -> str | None:
    launch, _ = launch.completed()
    args = launch.checked()
    if flags.world_size is None:
        args.world_size *= 2
        _say("assumed", f"a world size of {args.world_size}, two replicas of the layout; give --world-size")
    shrunk = shrink(launch, args)
    for flag, reason in shrunk.switched_off.items():
        _say("switched off", f"{flag}, as {reason}")
    if ignored := inert_flags(args):
        _say("no effect", " ".join(ignored))
    if len(shrunk.layouts) > 1:
        _say("note", f"{MOST_RANKS} ranks cannot hold all kinds of parallelism at once; two layouts together do")
    if flags.show_flags:
        _say("serial flags", str(shrunk.serial))
    verification = _Verification(flags, shrunk, args.seed)
    fault = next(filter(None, map(verification.first_difference, shrunk.layouts)), None)
    fault = fault or (verification.first_quantized_difference(args.fp8) if args.fp8 else None)
    return fault or (verification.first_wrong_slope() if flags.slope_check else None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu verify", "Check a launch's gradients. All other flags are those of `pretrain`.")
    parser.add_options(VerifyFlags, "verify")
    own, words = parser.parse_known_args(argv)
    flags = VerifyFlags(**vars(own))
    os.environ[DEVICE_VARIABLE] = os.environ.get(DEVICE_VARIABLE) or "cpu"
    try:
        fault = _first_fault(flags, Launch(tuple(words), flags.world_size))
    except RankFailure as failure:
        fault = str(failure)
    if fault:
        _say("FAILED", fault)
        sys.exit(MISMATCH_STATUS)
    _say("PASSED", "the launch trains as the plain serial run does")
