"""Builds the plan of a launch: its model, its stages, and what had to be assumed."""

import argparse
import dataclasses
import warnings
from typing import Any

from megatron_npu.core.pipeline_parallel.choice import schedule_for
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import UserError
from megatron_npu.tools.plan.build import Weight, weigh_stages
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.plan.stages import Stage, plan_stages
from megatron_npu.training.arguments import core_transformer_config_from_args, inert_flags, topology_from_args
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.global_vars import get_args
from megatron_npu.training.tokenizer import build_tokenizer

ASSUMED_VOCABULARY = 131072


@dataclasses.dataclass(frozen=True)
class Plan:
    args: argparse.Namespace
    config: Any
    layout: Topology
    schedule: Schedule
    weights: dict[str, Weight]
    stages: list[Stage]
    ignored_flags: list[str]
    warnings: list[str]
    assumptions: list[str]


def _vocabulary(args: argparse.Namespace) -> tuple[int, list[str]]:
    """The number of ids, and what had to be assumed for it."""
    if args.padded_vocab_size:
        return args.padded_vocab_size, []
    try:
        return build_tokenizer(args).vocab_size, []
    except UserError as error:
        source = "as --vocab-size says" if args.vocab_size else "a guess that --padded-vocab-size would replace"
        size = args.vocab_size or ASSUMED_VOCABULARY
        return size, [f"a vocabulary of {size}, {source}; the tokenizer did not open: {error}"]


def make_plan(given: Launch) -> Plan:
    launch, missing = given.completed()
    checked = launch.checked()
    vocab_size, assumptions = _vocabulary(checked if "--tokenizer-type" not in missing else given.parsed())
    if given.world_size is None:
        assumptions.append(f"a world size of {checked.world_size}, the least for this layout; give --world-size")
    if launch.has_users_layers(checked):
        source = f"the layers and the loss of {launch.script.path}" if launch.script else "the layer of --spec"
        assumptions.append(
            f"the activations, FLOPs and traffic of the standard model, since those of {source} are not known; "
            "parameters, gradients and optimizer state are your model's own"
        )
    if checked.lora_target_modules and checked.lora_load:
        assumptions.append("adapters of rank --lora-r; those of --lora-load may need up to three times that")
    if checked.fp8 and not checked.fp8_requantize_weights:
        assumptions.append(
            "the 8-bit copies of the weights that an Ascend 950 keeps; emulated in bf16, they take twice that"
        )
    if checked.stage:
        assumptions.append("rows of the full --seq-length, in which every token takes loss; real ones need less")
    if checked.stage == "dpo":
        assumptions.append("two rows for each pair, and no second model: the reference's scores are stored")
    layout = topology_from_args(checked)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those of the rules are among the notices
        holdings, weights = weigh_stages(launch.detached(max(vocab_size, 2)).on(layout.world_size), layout.pp)
        args = our_view(get_args())
        config = core_transformer_config_from_args(args)
    schedule = schedule_for(config.stage_placement(), config, args.num_microbatches)
    stages = plan_stages(config, args, layout, schedule, holdings)
    notices = [*checked.notices, *([f"training also needs {', '.join(missing)}"] if missing else [])]
    return Plan(args, config, layout, schedule, weights, stages, inert_flags(checked), notices, assumptions)
