"""The options that choose a post-training task, and those of DPO."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from megatron_npu.errors import named, raise_config_problems
from megatron_npu.options import option
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.flags.records import RecordFlags, given_flags

STAGES = ("sft", "dpo")


@dataclasses.dataclass
class StageFlags:
    stage: str | None = option(None, "sft trains on records, and dpo on pairs of answers. Default: pre-training.")


@dataclasses.dataclass
class DpoFlags:
    dpo_loss_type: Literal["sigmoid", "hinge", "ipo"] = option("sigmoid", "The loss on a pair's margin.")
    dpo_beta: float = option(0.1, "The higher it is, the closer the model stays to the reference.", above=0)
    dpo_label_smoothing: float = option(0.0, "Under sigmoid, the share of pairs taken to be wrong.", least=0, most=0.5)
    pref_ftx: float = option(0.0, "Add this many times the chosen answer's mean loss per token.", least=0)
    ref_model: str | None = option(None, "The reference. Default: the model that the run began from.", path=True)


def stage_of(args: Any) -> str | None:
    """None for pre-training, and for a program that has a `--stage` of its own."""
    return getattr(our_view(args), "stage", None)


def has_our_stage(args: Any) -> bool:
    """False for Megatron's checkpoints and for a program that declares `--stage`, where it may mean anything."""
    return hasattr(args, "replaced_options") and "stage" not in args.replaced_options


def rows_per_sample(args: argparse.Namespace) -> int:
    return 2 if stage_of(args) == "dpo" else 1


def dpo_notices(args: argparse.Namespace, has_dropout: bool) -> Iterator[str]:
    """For both engines."""
    if stage_of(args) != "dpo":
        if flags := given_flags(DpoFlags, args):
            yield f"no effect without {named('--stage')} dpo: {' '.join(map(named, flags))}"
        return
    if args.dpo_label_smoothing and args.dpo_loss_type != "sigmoid":
        yield f"{named('--dpo-label-smoothing')} has no effect on the {args.dpo_loss_type} loss"
    if has_dropout:
        yield "dropout is on in the model and off in DPO's reference, which makes the margins noisy; set it to 0"


def _problems(args: argparse.Namespace) -> Iterator[str]:
    if args.stage is None:
        yield from (f"{flag} is for fine-tuning; add --stage sft or dpo" for flag in given_flags(RecordFlags, args))
    elif args.stage not in STAGES:
        yield f"--stage is {args.stage!r}; use one of {', '.join(STAGES)}, or leave it out to pre-train"
    elif args.stage == "sft":
        if args.is_pairwise_dataset:
            yield "--is-pairwise-dataset gives pairs, and --stage sft reads single records; use --stage dpo"
    else:
        if args.is_instruction_dataset and not args.is_pairwise_dataset:
            yield "--is-instruction-dataset gives single records, and --stage dpo reads pairs; use --stage sft"
        if args.pack or args.neat_pack:
            yield "--stage dpo does not pack its pairs; drop --pack and --neat-pack, and give --no-pad-to-seq-lengths"


def check_stage(args: argparse.Namespace) -> None:
    raise_config_problems(_problems(args))
    args.notices += dpo_notices(args, bool(args.hidden_dropout or args.attention_dropout))
    if args.stage and args.eod_mask_loss:
        args.notices.append("--eod-mask-loss has no effect with --stage: the records' labels say what takes loss")
    if args.stage == "dpo" and args.mtp_num_layers and args.mtp_loss_scaling_factor:
        args.notices.append(
            "under DPO, MTP's loss is taken on the chosen answers only; --mtp-loss-scaling-factor 0 leaves it out"
        )
