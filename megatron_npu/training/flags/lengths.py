"""The flags that say how far a task's rows are padded."""

import argparse
import dataclasses
import math

from megatron_npu.options import run_option


@dataclasses.dataclass
class LengthFlags:
    pad_to_seq_lengths: bool = run_option(True, "In post-training, pad only to the longest row of each micro-batch.")
    pad_to_multiple_of: int = run_option(8, "With --no-pad-to-seq-lengths, round that length up to this.", least=1)


def length_multiple(args: argparse.Namespace) -> int:
    """What the length of a padded row is a multiple of, unless it is --seq-length."""
    if args.pad_to_seq_lengths:
        return args.seq_length
    cp, tp = args.context_parallel_size, args.tensor_model_parallel_size if args.sequence_parallel else 1
    return math.lcm(args.pad_to_multiple_of, tp * cp, 2 * cp if cp > 1 else 1)


def check_lengths(args: argparse.Namespace) -> None:
    if args.pad_to_seq_lengths and args.pad_to_multiple_of != LengthFlags.pad_to_multiple_of:
        args.notices.append("--pad-to-multiple-of does nothing without --no-pad-to-seq-lengths")
