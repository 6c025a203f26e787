"""`megatron-npu plan`: checks a launch, and sizes its memory and traffic, with no data, tokenizer or device."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_npu.core.device import DEVICE_VARIABLE
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import option, value_problems
from megatron_npu.tools.plan.advice import advice_text, describe_ranking
from megatron_npu.tools.plan.command_line import read_command_line
from megatron_npu.tools.plan.headroom import Headroom
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.plan.planning import make_plan
from megatron_npu.tools.plan.report import GIB, as_text, describe_plan
from megatron_npu.tools.plan.suggest import defaults_in_the_way, plan_of_any_layout, suggest

_SUGGESTIONS = 8


@dataclasses.dataclass
class PlanFlags:
    world_size: int | None = option(None, "Ranks of the launch. Default: the fewest that hold its layout.", least=1)
    json: bool = option(False, "Print one JSON object, and nothing else.")
    device_memory_gb: float | None = option(None, "GiB for a device's tensors and HCCL buffers.", above=0, most=2**20)
    suggest: bool = option(False, "Rank the layouts that fit --device-memory-gb.")
    devices_per_node: int = option(8, "Devices that are joined by fast links, for --suggest.", least=1)
    headroom_percent: float = option(
        10.0,
        "The share of a device that a suggestion leaves free for transfers, workspaces and fragmentation.",
        least=0,
        most=90,
    )
    routing_imbalance: float = option(
        1.5,
        "A suggestion must fit when a rank's experts get this many times their share of tokens.",
        least=1,
        most=1024,
    )

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))
        if self.suggest and self.device_memory_gb is None:
            raise ConfigError("--suggest needs --device-memory-gb; give the memory of one device")


def _report(flags: PlanFlags, launch: Launch) -> dict[str, Any]:
    try:
        plan, is_own_plan = make_plan(launch), True
    except ConfigError as error:
        if not flags.suggest or (other := plan_of_any_layout(launch, flags.devices_per_node)) is None:
            raise
        plan, is_own_plan = other, False
        plan.assumptions.insert(0, f"another layout, as the given one fails: {error}")
    if flags.suggest and (defaults := defaults_in_the_way(launch)):
        plan.warnings.append(f"to use a suggested layout, remove the script's defaults for {', '.join(defaults)}")
    report = describe_plan(plan)
    if flags.device_memory_gb is not None:
        memory = round(flags.device_memory_gb * GIB)
        report |= {"device_memory_bytes": memory, "fits": report["needed_bytes_per_rank"] <= memory}
        if flags.suggest:
            headroom = Headroom(memory, flags.headroom_percent, flags.routing_imbalance)
            ranking = suggest(launch, plan, is_own_plan, headroom, flags.devices_per_node, _SUGGESTIONS)
            report |= describe_ranking(ranking, launch, headroom, flags.devices_per_node)
    return report


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What a user's code prints, or a program that it starts, must not get into the report."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ[DEVICE_VARIABLE] = "cpu"  # a device that is present may be busy
    line = read_command_line("plan", "Check a launch, and estimate its memory and traffic.", PlanFlags, argv)
    flags = PlanFlags(**vars(line.own))
    with _printing_to_stderr():
        report = line.study(lambda launch: _report(flags, launch))
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        print(as_text(report), *([advice_text(report)] if flags.suggest else []), sep="\n\n")
