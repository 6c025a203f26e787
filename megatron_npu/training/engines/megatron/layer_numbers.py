"""No-op layers shift the numbers of the other layers, and may move between runs. Loading matches layers by order."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import nesting, ranks
from megatron_npu.core.dist_checkpointing.mapping import ShardedBase

_LAYER = re.compile(r"decoder\.layers\.(\d+)(\..*)")


def _numbers(keys: Iterable[str]) -> set[int]:
    return {int(match[1]) for key in keys if (match := _LAYER.fullmatch(key))}


def renumber_as_stored(request: dict[str, Any], folder: Path) -> None:
    """Make the request's n-th layer with weights ask for the checkpoint's n-th. All ranks must call it."""
    entries = [leaf for leaf in nesting.leaves(request) if isinstance(leaf, ShardedBase)]
    ours = sorted(set().union(*ranks.gather_on_all(_numbers(entry.key for entry in entries))))
    with ranks.together(f"read {folder}"):
        # Megatron's stacked layers have no numbers in their keys.
        stored = sorted(_numbers(dist_checkpointing.load_tensors_metadata(folder))) or range(len(ours))
    if len(stored) == len(ours):  # else the load names what does not fit
        numbers = dict(zip(ours, stored, strict=True))
        for entry in entries:
            if match := _LAYER.fullmatch(entry.key):
                entry.key = f"decoder.layers.{numbers[int(match[1])]}{match[2]}"
