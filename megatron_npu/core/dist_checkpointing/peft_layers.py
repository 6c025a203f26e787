"""Finds LoRA's factors in the rank files of MindSpeed-LLM, whose linear layers peft has wrapped."""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megatron_npu.core.dist_checkpointing.directory import damaged

_LINEAR = re.compile(r"(?P<module>.*)\.lora_(?P<factor>[AB])\.default\.weight")
_GROUPED = re.compile(r"(?P<module>.*\.experts\.weight[12])_lora_(?P<factor>[ab])")


class Piece(NamedTuple):
    """The LoRA factors of one shard of a weight."""

    shape: tuple[int, ...]  # of the whole weight
    a: Tensor
    b: Tensor


def is_factor(name: str) -> bool:
    return bool(_LINEAR.fullmatch(name) or _GROUPED.fullmatch(name))


def unwrapped(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def pairs(
    factors: dict[str, Tensor], local_experts: Callable[[], int], args: argparse.Namespace, file: Path
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each matrix of a rank: its name, A [r, in] and B [out, r]. Grouped experts are named as sequential ones."""
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in factors.items():
        match = _LINEAR.fullmatch(name) or _GROUPED.fullmatch(name)
        assert match is not None
        by_module.setdefault(match["module"], {})[match["factor"]] = tensor
    for module, found in by_module.items():
        if len(found) != 2:
            raise damaged(file, f"it has only one of the two LoRA factors of '{module}'")
        if "A" in found:
            yield f"{module}.weight", found["A"], found["B"]
            continue
        # The stored shapes mislead: the memory is [experts, in, r] and [experts, r, out].
        (owner, _, number), count = module.rpartition(".weight"), local_experts()
        rank = (
            getattr(args, "lora_r", None) or found["a" if number == "1" else "b"].numel() // count // args.hidden_size
        )
        stacks = found["a"].reshape(count, -1, rank).mT, found["b"].reshape(count, rank, -1).mT
        for local, (a, b) in enumerate(zip(*stacks, strict=True)):
            yield f"{owner}.local_experts.{local}.linear_fc{number}.weight", a, b
