"""Runs the toy on each layout and on one rank, compares the runs, and prints what it finds."""

import argparse
import functools
from collections.abc import Callable

import numpy as np

from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import Finding, assemble, compare, other_initial_weights
from megatron_npu.tools.verify.quantized import compare_quantized, quantized
from megatron_npu.tools.verify.ranks import run_forked
from megatron_npu.tools.verify.record import (
    Record,
    initial_weights,
    record_training,
    start_amid_training,
    start_from_weights,
)
from megatron_npu.tools.verify.script import require_real_parameters, train_serial, unshrunk_flags
from megatron_npu.tools.verify.shrink import STEPS, Shrunk
from megatron_npu.tools.verify.slopes import check_slopes
from megatron_npu.training.arguments import topology_from_args
from megatron_npu.training.engines.megatron.engine import MegatronEngine


def say(label: str, text: str) -> None:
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


class Verification:
    """`args` are the checked settings of the real `launch`. Each `first_` method returns a fault, or None."""

    def __init__(
        self, launch: Launch, args: argparse.Namespace, shrunk: Shrunk, seconds: float, shows_flags: bool
    ) -> None:
        self.launch, self.args, self.shrunk, self.seed = launch, args, shrunk, args.seed
        self.seconds, self.shows_flags = seconds, shows_flags
        self._serial: dict[int, Record] = {}

    def fit_script(self) -> None:
        """Finds out whether the script's data and model work at toy size."""
        if flags := unshrunk_flags(self.shrunk.serial):
            say("not shrunk", f"the script's own {' '.join(flags)}")
        self.shrunk, serial, cause = train_serial(self.shrunk, self.args, self.seconds)
        self._serial[self.seed] = serial
        if cause:
            say("data", f"generated tokens, since the script's datasets do not work in the toy: {cause}")

    def require_whole_model(self) -> None:
        serial = self._serial_run(self.seed)
        if cause := require_real_parameters(self.launch, self.args, self.shrunk.serial, serial, self.seconds):
            say("not checked", f"whether the toy has all of the real model's parameters; building that failed: {cause}")

    def _train(
        self, launch: Launch, seed: int, start: Callable[[Launch], MegatronEngine] = start_amid_training
    ) -> list[Record]:
        work = functools.partial(record_training, launch.changed(seed=seed), start)
        return run_forked(launch.world_size or 1, work, self.seconds)

    def _serial_run(self, seed: int) -> Record:
        if seed not in self._serial:
            (self._serial[seed],) = self._train(self.shrunk.serial, seed)
        return self._serial[seed]

    @functools.cached_property
    def _random_weights(self) -> set[str]:
        """The tensors whose initial values change with the seed. Any other must start alike on every layout."""
        launches = (self.shrunk.serial.changed(seed=seed) for seed in (self.seed, self.seed ^ 1))
        first, second = (
            assemble(run_forked(1, functools.partial(initial_weights, each), self.seconds)[0]) for each in launches
        )
        return {name for name, values in first.items() if not np.array_equal(values, second[name])}

    def _train_from_same_weights(self, launch: Launch, seed: int, serial: Record) -> list[Record]:
        """A user's layer may draw its weights from torch's generator, so that they depend on the layout."""
        records = self._train(launch, seed)
        others = other_initial_weights(records, serial) if self.launch.has_users_layers(self.args) else {}
        if not (weights := {name: values for name, values in others.items() if name in self._random_weights}):
            return records
        names = next(iter(weights)) + (f" and {len(weights) - 1} more" if len(weights) > 1 else "")
        say("  again", f"the initial values of {names} depend on the layout; starting from the serial run's")
        return self._train(launch, seed, functools.partial(start_from_weights, weights))

    def _compare(self, launch: Launch, seed: int) -> tuple[list[Finding], bool]:
        """Also returns whether tokens went to other experts, no later than in the step of the first difference."""
        serial = self._serial_run(seed)
        records = self._train_from_same_weights(launch, seed, serial)
        findings = list(compare(records, serial))
        step = next((finding.step for finding in findings if finding.differs), 0)
        steps = zip(records[0].steps[:step], serial.steps, strict=False)
        return findings, any(not np.array_equal(ours.expert_load, plain.expert_load) for ours, plain in steps)  # type: ignore[arg-type]

    def first_difference(self, launch: Launch) -> str | None:
        say("layout", _describe_layout(launch))
        if self.shows_flags:
            say("  flags", str(launch))
        findings, was_rerouted = self._compare(launch, self.seed)
        if was_rerouted:
            say("  again", "some tokens chose other experts, as a tie in rounding would cause; trying another seed")
            findings, _ = self._compare(launch, self.seed ^ 1)
        if fault := _fault_among(findings):
            return fault
        worst = {finding.kind: finding.error for finding in sorted(findings, key=lambda finding: finding.error)}
        tensors = len({finding.name for finding in findings if finding.kind == "gradient"})
        errors = f"losses and norm {worst['figure']:.0e}, {tensors} gradients {worst['gradient']:.0e}"
        say("  agrees", f"over {STEPS} steps; largest relative errors: {errors}, updates {worst['update']:.0e}")
        return None

    def first_quantized_difference(self, fp8: str) -> str | None:
        serial = functools.cache(lambda seed: self._train(quantized(self.shrunk.serial, fp8), seed)[0])
        for launch in self.shrunk.layouts:
            for seed in (self.seed, self.seed ^ 1):  # a value that rounds the other way may send a token elsewhere
                records = self._train_from_same_weights(quantized(launch, fp8), seed, serial(seed))
                findings = list(compare_quantized(records, serial(seed)))
                if not _fault_among(findings):
                    break
            if fault := _fault_among(findings):
                return fault
            worst = max(finding.error for finding in findings)
            say("MXFP8", f"a step agrees with one rank's in MXFP8; the largest relative error is {worst:.0e}")
        return None

    def first_wrong_slope(self) -> str | None:
        (findings,) = run_forked(1, functools.partial(check_slopes, self.shrunk.shallow), self.seconds)
        if not (fault := _fault_among(findings)):
            worst, kinds = max(finding.error for finding in findings), len({finding.name for finding in findings})
            say("slopes", f"the gradients of {kinds} kinds of weight match the loss's slopes within {worst:.0e}")
        elif self.launch.has_users_layers(self.args):
            say("note", "if your gradient is on purpose not that of the loss you return, give --no-slope-check")
        return fault
