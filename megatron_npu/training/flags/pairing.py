"""Decides whether a launch that asks for paired passes can have them, and words the notice if it cannot."""

import argparse
from collections.abc import Iterator

from megatron_npu.core.features import CAN_OVERLAP, PAIRING_FLAGS
from megatron_npu.options import flag_of_name


def asks_for_pairs(args: argparse.Namespace) -> str | None:
    """The flag that asks for paired passes, or None."""
    return next((flag_of_name(name) for name in PAIRING_FLAGS if getattr(args, name)), None)


def derive_overlap(args: argparse.Namespace) -> None:
    """Paired passes build on the overlap within a layer. A pass without a partner gets that overlap alone."""
    if asks_for_pairs(args) and CAN_OVERLAP.holds(argparse.Namespace(features=args)):
        args.moe_alltoall_overlap_comm = True


def _obstacle(args: argparse.Namespace) -> str | None:
    ranks, has_chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    if ranks > 1 and not has_chunks:
        return "a pipeline pairs passes only with virtual stages or --schedules-method dualpipev"
    if args.num_microbatches <= ranks and (args.schedules_method or not has_chunks):
        return f"pairing passes takes at least {ranks + 1} micro-batches in a step"
    return None


def pairing_notices(args: argparse.Namespace) -> Iterator[str]:
    """For a launch that is valid, and whose schedule is settled."""
    if (flag := asks_for_pairs(args)) is None:
        if args.delay_wgrad_compute:
            yield "--delay-wgrad-compute does nothing without --overlap-moe-expert-parallel-comm"
    elif not args.moe_alltoall_overlap_comm:
        yield f"{flag} does nothing without {CAN_OVERLAP.text}"
    elif obstacle := _obstacle(args):
        yield f"{flag} runs as --moe-alltoall-overlap-comm, within each layer: {obstacle}"
