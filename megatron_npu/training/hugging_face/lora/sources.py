"""The adapters in a checkpoint of ours, in MindSpeed-LLM's rank files or in a peft folder. Nothing is collective."""

import argparse
import functools
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.core.lora.config import fused_name
from megatron_npu.core.lora.factors import stacked, summed
from megatron_npu.core.lora.loading import Adapters
from megatron_npu.core.parameters.adapter import A_SUFFIX, B_SUFFIX, LowRank
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face.config import families_near
from megatron_npu.training.hugging_face.lora.peft_folder import CONFIG, PeftFolder, is_peft_folder
from megatron_npu.training.hugging_face.lora.peft_names import adapters_of_peft
from megatron_npu.training.hugging_face.lora.record import LoraRecord, is_weight

if TYPE_CHECKING:
    from megatron_npu.core.dist_checkpointing.peft_layers import Piece

Value = TypeVar("Value")
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")


def layer_numbers(keys: Iterable[str]) -> list[int]:
    return sorted({int(match[0]) for key in keys if (match := _LAYER.search(key))})


def renumbered(by_key: Mapping[str, Value], theirs: Sequence[int], ours: Sequence[int]) -> dict[str, Value]:
    """Renumbers the layers in the keys, for a model whose no-op layers are in other places."""
    numbers = dict(zip(map(str, theirs), map(str, ours), strict=True)) if len(theirs) == len(ours) else {}
    return {_LAYER.sub(lambda match: numbers.get(match[0], match[0]), key): value for key, value in by_key.items()}


def factor_keys(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each adapted module, the keys of its A and its B. A shared A is stored once."""
    modules = [key.removesuffix(B_SUFFIX) for key in keys if key.endswith(B_SUFFIX) and is_weight(key)]
    holders = {fused_name(module): module for module in modules if module + A_SUFFIX in keys}
    owners = {module: module if module + A_SUFFIX in keys else holders[fused_name(module)] for module in modules}
    return {module: (owner + A_SUFFIX, module + B_SUFFIX) for module, owner in owners.items()}


def adapters_under(keys: Collection[str], read: Callable[[str], Tensor], scale: float) -> Adapters:
    """From the tensors of a checkpoint of ours."""

    def factors(a: str, b: str) -> LowRank:
        return LowRank(read(a), read(b), scale)

    return {module: functools.partial(factors, *pair) for module, pair in factor_keys(keys).items()}


def _of_pieces(pieces: Mapping[tuple[int, ...], "Piece"], alpha: float) -> LowRank:
    """Joins the ranks' factors into one adapter, by padding each with zeros outside its shard."""
    *experts, rows, columns = next(iter(pieces.values())).shape
    terms: list[list[LowRank]] = [[] for _ in range(experts[0] if experts else 1)]
    for (*expert, row, column), (_, own_a, own_b) in pieces.items():
        a, b = own_a.new_zeros(len(own_a), columns), own_b.new_zeros(rows, len(own_a))
        a[:, column : column + own_a.shape[1]], b[row : row + len(own_b)] = own_a.detach(), own_b.detach()
        terms[expert[0] if expert else 0].append(LowRank(a, b, alpha / len(a)))
    return stacked(terms) if experts else summed(terms[0])


def adapters_in_checkpoint(folder: Path, common: dict[str, Any], args: argparse.Namespace) -> Adapters:
    """The checkpoint's adapters, if it has any, under the names that they have in the model of `args`."""
    from megatron_npu.core.dist_checkpointing.loading import WholeTensors  # slow to import
    from megatron_npu.core.dist_checkpointing.rank_files import RankFiles

    if record := LoraRecord.of(common):
        tensors = WholeTensors(folder)
        found = adapters_under(tensors.shapes, tensors.read, record.config.scale)
        return renumbered(found, architecture_of(common["args"]).slots, architecture_of(args).slots)
    if not (directory.holds_rank_files(folder) and (files := RankFiles(folder)).has_adapters):
        return {}
    alpha, slots = getattr(common["args"], "lora_alpha", None) or args.lora_alpha, architecture_of(args).slots
    found = {module: functools.partial(_of_pieces, pieces, alpha) for module, pieces in files.index().adapters.items()}
    return renumbered(found, range(len(slots)), slots)


def open_adapters(path: str, args: argparse.Namespace) -> tuple[Adapters, LoraRecord | None]:
    """What --lora-load names, with its record if it is a checkpoint of ours."""
    if is_peft_folder(path):
        return adapters_of_peft(PeftFolder(path), architecture_of(args), families_near(args)), None
    if (folder := folders.latest_checkpoint(path)) is None:
        raise CheckpointError(f"--lora-load {path} is not a folder with a checkpoint or an {CONFIG}; fix the path")
    common = dist_checkpointing.load_common_state_dict(folder)
    if "fsdp2_format" in common:
        raise CheckpointError(
            f"--lora-load {path} is from `fsdp2`. Run `megatron-npu convert --load-dir {shlex.quote(path)} --save-dir "
            "NEW --to peft`, and use NEW"
        )
    if not (adapters := adapters_in_checkpoint(folder, common, args)):
        raise CheckpointError(f"--lora-load {path} holds no adapters; name a LoRA run's, or give this one as --load")
    return adapters, LoraRecord.of(common)
