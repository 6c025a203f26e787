"""Printing once, however many ranks there are."""

import sys

from megatron_npu.core import collectives


def is_last_rank() -> bool:
    world = collectives.world()
    return world.rank == world.size - 1


def _print(message: str) -> None:
    # One write, so that the lines of several ranks do not interleave.
    sys.stdout.write(f"{message}\n")
    sys.stdout.flush()


def print_rank_0(message: str) -> None:
    if collectives.world().rank == 0:
        _print(message)


def print_rank_last(message: str) -> None:
    if is_last_rank():
        _print(message)
