"""`megatron-npu plan`: checks a launch, and sizes its memory and traffic, with no data, tokenizer or device."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.device import DEVICE_VARIABLE
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import FlagParser, option, value_problems
from megatron_npu.tools.plan.advice import advice_text, describe_ranking
from megatron_npu.tools.plan.headroom import Headroom
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.plan.planning import make_plan
from megatron_npu.tools.plan.report import GIB, as_text, describe_plan
from megatron_npu.tools.plan.suggest import plan_of_any_layout, suggest

_SUGGESTIONS = 8


@dataclasses.dataclass
class PlanFlags:
    world_size: int | None = option(None, "Ranks of the launch. Default: the fewest that hold its layout.", least=1)
    json: bool = option(False, "Print one JSON object, and nothing else.")
    device_memory_gb: float | None = option(None, "GiB for a device's tensors and HCCL buffers.", above=0, most=2**20)
    suggest: bool = option(False, "Rank the layouts that fit --device-memory-gb.")
    devices_per_node: int = option(8, "Devices joined by fast links, for that ranking.", least=1)
    headroom_percent: float = option(
        10.0,
        "Of a device, what a suggestion leaves for transfers in flight, workspaces and fragments.",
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
    report = describe_plan(plan)
    if flags.device_memory_gb is not None:
        memory = round(flags.device_memory_gb * GIB)
        report |= {"device_memory_bytes": memory, "fits": report["needed_bytes_per_rank"] <= memory}
        if flags.suggest:
            headroom = Headroom(memory, flags.headroom_percent, flags.routing_imbalance)
            ranking = suggest(launch, plan, is_own_plan, headroom, flags.devices_per_node, _SUGGESTIONS)
            report |= describe_ranking(ranking, launch, headroom, flags.devices_per_node)
    return report


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu plan", "Check and size a launch. All other flags are those of `pretrain`.")
    parser.add_options(PlanFlags, "plan")
    own, words = parser.parse_known_args(argv)
    flags = PlanFlags(**vars(own))
    os.environ[DEVICE_VARIABLE] = "cpu"  # a device that is present may be busy
    with contextlib.redirect_stdout(sys.stderr):  # a --spec of the user's may print
        report = _report(flags, Launch(tuple(words), flags.world_size))
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        print(as_text(report), *([advice_text(report)] if flags.suggest else []), sep="\n\n")
