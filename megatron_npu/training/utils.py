"""Printing once, however many ranks there are; and the helpers that copies of Megatron's scripts import."""

import argparse
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.datasets.utils import Blend, get_blend_from_list
from megatron_npu.core.runtime import collectives
from megatron_npu.core.utils import get_batch_on_this_cp_rank as get_batch_on_this_cp_rank
from megatron_npu.core.utils import unwrap_model as unwrap_model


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


def get_batch_on_this_tp_rank(data_iterator: Iterator[dict[str, Tensor]]) -> dict[str, Tensor | None]:
    """The next micro-batch on the device, in Megatron's order. Under `pretrain` every rank reads its own."""
    batch = next(data_iterator)
    names = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")
    return {name: device.to_device(batch[name]) if name in batch else None for name in names}


def get_blend_and_blend_per_split(args: argparse.Namespace) -> tuple[Blend | None, list[Blend | None] | None]:
    per_split = [get_blend_from_list(getattr(args, f"{split}_data_path")) for split in ("train", "valid", "test")]
    return get_blend_from_list(args.data_path), per_split if any(per_split) else None


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    group = parallel_state.get_group("dp")
    own = torch.cat([loss.detach().float().reshape(1) for loss in losses])
    return collectives.all_reduce(own, group, what="the reported losses").wait() / group.size
