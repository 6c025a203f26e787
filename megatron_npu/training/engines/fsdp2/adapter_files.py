"""A transformers model's adapters in a peft folder or in a checkpoint. Nothing here is collective."""

import collections
import functools
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch.nn.functional as F
from torch import nn

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.fsdp2.lora_loading import mergeable_sites
from megatron_npu.core.fsdp2.lora_targets import is_stack, matrix_shape
from megatron_npu.core.fsdp2.stored_layout import EXPERT_PARTS, StoredLayout
from megatron_npu.core.lora.factors import stacked
from megatron_npu.core.lora.loading import Adapters, check_shape, require_placed
from megatron_npu.core.lora.transform import Site
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.hugging_face.lora.peft_folder import CONFIG, PeftFolder, is_peft_folder
from megatron_npu.training.hugging_face.lora.record import LoraRecord
from megatron_npu.training.hugging_face.lora.sources import adapters_under

_SINGLE = re.compile(r"(?P<owner>.+)\.(?P<expert>[0-9]+)\.(?P<part>\w+)")
Part = tuple[int, int, int]  # the expert, and which of how many equal runs of its rows


def _as_now_named(module: str) -> str:
    """transformers 5 renamed Mixtral's blocks."""
    return module.replace(".block_sparse_moe.", ".mlp.")


def _place_in_stack(module: str, sites: Mapping[str, Site]) -> tuple[str, Part] | None:
    """For the name of a single expert's matrix."""
    if not (match := _SINGLE.fullmatch(_as_now_named(module))):
        return None
    for key, layouts in EXPERT_PARTS.items():
        site, expert = sites.get(f"{match['owner']}.{key}"), int(match["expert"])
        for parts in layouts if site and is_stack(site) and expert < len(site.weight) else ():
            if match["part"] in parts:
                return f"{match['owner']}.{key}", (expert, parts.index(match["part"]), len(parts))
    return None


def _put_together(peft: PeftFolder, site: Site, parts: Mapping[str, Part]) -> LowRank:
    count, rows, columns = matrix_shape(site)
    experts: list[list[LowRank]] = [[] for _ in range(count)]
    for module, (expert, index, runs) in parts.items():
        factors, share = peft.read(module), rows // runs
        check_shape(module, factors, (share, columns))
        experts[expert].append(factors._replace(b=F.pad(factors.b, (0, 0, index * share, rows - (index + 1) * share))))
    return stacked(experts)


def _adapters_of_peft(peft: PeftFolder, sites: Mapping[str, Site]) -> Adapters:
    found, singles = {}, collections.defaultdict[str, dict[str, Part]](dict)
    for module in peft.modules:
        if place := _place_in_stack(module, sites):
            singles[place[0]][module] = place[1]
        else:
            found[module if module in sites else _as_now_named(module)] = functools.partial(peft.read, module)
    return found | {name: functools.partial(_put_together, peft, sites[name], parts) for name, parts in singles.items()}


def adapters_in(checkpoint: Path, record: LoraRecord) -> Adapters:
    from megatron_npu.core.dist_checkpointing.loading import WholeTensors  # slow to import

    tensors = WholeTensors(checkpoint)
    return adapters_under(tensors.shapes, tensors.read, record.config.scale)


def open_adapters(path: str, model: nn.Module) -> tuple[Adapters, LoraRecord | None]:
    """What `lora_load` names, with its record if it is a checkpoint."""
    sites, start, record = mergeable_sites(model), f"{named('--lora-load')} {path}", None
    if is_peft_folder(path):
        adapters = _adapters_of_peft(PeftFolder(path), sites)
    else:
        if (folder := folders.latest_checkpoint(path) or folders.latest_checkpoint(Path(path, "checkpoints"))) is None:
            raise CheckpointError(f"{start} is not a folder with a checkpoint or an {CONFIG}; fix the path")
        if "fsdp2_format" not in (common := dist_checkpointing.load_common_state_dict(folder)):
            raise CheckpointError(
                f"{start} is not from `fsdp2`. Run `megatron-npu convert --load-dir {shlex.quote(path)} --save-dir NEW "
                "--to peft`, and use NEW"
            )
        if (record := LoraRecord.of(common)) is None:
            raise CheckpointError(f"{start} holds no adapters; name a LoRA run's")
        adapters = adapters_in(folder, record)
    require_placed(adapters, sites)
    return adapters, record


def peft_modules(site: Site, layout: StoredLayout) -> Iterator[tuple[str, tuple[int, slice] | None]]:
    """peft's module names for a site. If the base stores experts separately, each comes with its place in the stack."""
    pieces, owner = layout.sources.get(site.name) if is_stack(site) else None, site.name.rpartition(".")[0]
    if isinstance(pieces, list) and all(
        len(piece.shape) == 2 and _as_now_named(piece.key).startswith(f"{owner}.") for piece in pieces
    ):
        yield from ((piece.key.removesuffix(".weight"), (piece.offset[0], piece.region[1])) for piece in pieces)
    else:
        yield site.name, None


def named_for_peft(adapters: Adapters, sites: Mapping[str, Site], layout: StoredLayout) -> dict[str, LowRank]:
    """An expert's gate and up each get a copy of their A."""
    found = {}
    for name, read in adapters.items():
        a, b, scale = factors = read()
        for module, place in peft_modules(sites[name], layout):
            found[module] = factors if place is None else LowRank(a[place[0]], b[place], scale)
    return found
