"""`megatron-npu verify`: shrinks a launch, and compares its training with a plain serial run's."""

import dataclasses
import os
import sys
from collections.abc import Sequence

from megatron_npu.core.device import DEVICE_VARIABLE
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, value_problems
from megatron_npu.tools.plan.command_line import read_command_line
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.ranks import RankFailure
from megatron_npu.tools.verify.shrink import MOST_RANKS, shrink
from megatron_npu.tools.verify.verification import Verification, say
from megatron_npu.training.arguments import inert_flags

MISMATCH_STATUS = 1


@dataclasses.dataclass
class VerifyFlags:
    world_size: int | None = option(None, "Ranks of the real launch. Default: two replicas of its layout.", least=1)
    timeout_seconds: float = option(300, "How long one of the runs may take.", above=0, most=86400)
    slope_check: bool = option(True, "Do not compare the gradients with finite differences of the loss.")
    show_flags: bool = option(False, "Print the flags of each shrunken run.")

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))


def _first_fault(flags: VerifyFlags, launch: Launch) -> str | None:
    launch, _ = launch.completed()
    args = launch.checked()
    if flags.world_size is None:
        args.world_size *= 2
        say("assumed", f"a world size of {args.world_size}, two replicas of the layout; give --world-size")
    shrunk = shrink(launch, args)
    for flag, reason in shrunk.switched_off.items():
        say("switched off", f"{flag}, as {reason}")
    if ignored := inert_flags(args):
        say("no effect", " ".join(ignored))
    if len(shrunk.layouts) > 1:
        say("note", f"{MOST_RANKS} ranks cannot hold all kinds of parallelism at once; two layouts together do")
    if flags.show_flags:
        say("serial flags", str(shrunk.serial))
    verification = Verification(launch, args, shrunk, flags.timeout_seconds, flags.show_flags)
    if launch.script:
        verification.fit_script()
    if launch.has_users_layers(args):
        verification.require_whole_model()
    fault = next(filter(None, map(verification.first_difference, verification.shrunk.layouts)), None)
    fault = fault or (verification.first_quantized_difference(args.fp8) if args.fp8 else None)
    return fault or (verification.first_wrong_slope() if flags.slope_check else None)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ[DEVICE_VARIABLE] = os.environ.get(DEVICE_VARIABLE) or "cpu"
    line = read_command_line("verify", "Check a launch's gradients against a serial run's.", VerifyFlags, argv)
    flags = VerifyFlags(**vars(line.own))
    try:
        fault = line.study(lambda launch: _first_fault(flags, launch))
    except RankFailure as failure:
        fault = str(failure)
    if fault:
        say("FAILED", fault)
        sys.exit(MISMATCH_STATUS)
    say("PASSED", "the launch trains as the plain serial run does")
