"""Hugging Face's weights into a model on any layout, from a folder or from tensors in memory."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.boxes import boxes_of
from megatron_npu.core.dist_checkpointing.weight_files import TRAINABLE
from megatron_npu.core.lora import base_entries
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.library.chunks import Model, chunk_list, optimizers_of
from megatron_npu.library.description import Description, Folder, describe
from megatron_npu.library.offloading import require_on_device
from megatron_npu.training import hugging_face
from megatron_npu.training.hugging_face.families.rules import EMBEDDING, OUTPUT
from megatron_npu.training.hugging_face.loading import RECOMPUTED, check_built, shards_of
from megatron_npu.training.hugging_face.tensors import (
    Overlap,
    Shape,
    check_shapes,
    links_of,
    mtp_copies,
    mtp_layers_in,
    renamed,
)

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


def prefixes(ignore: str | Sequence[str]) -> tuple[str, ...]:
    return (ignore,) if isinstance(ignore, str) else tuple(ignore)


class _Receiver:
    """Copies this rank's part of each tensor. Names are not known in advance, so every spelling of them is accepted."""

    def __init__(self, chunks: list, description: Description, ignore: tuple[str, ...]) -> None:
        self.model, self.ours = description.config, description.architecture
        architecture, spellings = self.model.architecture, self.model.family.spellings()
        states = [base_entries(chunk.sharded_state_dict()) for chunk in chunks]
        shards = [shard for shard in shards_of(states) if not shard.key.startswith(ignore)]
        self.all_links = [links_of(architecture, each, self.ours.slots, self.ours.mtp_num_layers) for each in spellings]
        self.needed = {key: link for key, link in self.all_links[0].items() if not key.startswith(ignore)}
        check_built(shards, {key: link.shape for key, link in self.needed.items()}, description.options.load)

        self.shapes: dict[str, Shape] = {}
        self.targets: dict[str, list[Overlap]] = collections.defaultdict(list)
        for links in self.all_links:
            new = {name: shape for link in links.values() for name, shape in link.their_shapes.items()}
            new = {name: shape for name, shape in new.items() if name not in self.shapes}
            self.shapes |= new
            for shard in (shard for shard in shards if not new.keys().isdisjoint(links[shard.key].their_shapes)):
                for overlap in (o for box in boxes_of(shard) for o in links[shard.key].overlaps(box.data, box.offset)):
                    if overlap.name in new:
                        self.targets[overlap.name].append(overlap)
        # A tied model's state dict has the embedding under both names.
        tied = () if architecture.untie_embeddings_and_output_weights else spellings
        self.tied = {renamed(name, each.renames) for each in tied for name in (EMBEDDING, OUTPUT)}
        self.embedding = renamed(EMBEDDING, self.model.family.renames)
        self.found: dict[str, Shape] = {}
        held = {tensor.untyped_storage() for chunk in chunks for tensor in (*chunk.parameters(), *chunk.buffers())}
        self.problems = [
            f"sharded_state_dict gives a copy of {shard.key}, which was not loaded; give a view, or load from a folder"
            for shard in shards
            if shard.data is not None and shard.data.untyped_storage() not in held
        ]

    def take(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or hasattr(tensor, "placements") or tensor.is_meta:
            self.problems.append(f"{name} is not a whole tensor with values; of a DTensor, give its full_tensor()")
            return
        own_name = self.embedding if name in self.tied else name
        is_repeated = own_name in self.found
        self.found[own_name] = tuple(tensor.shape)
        if self.shapes.get(own_name) != tensor.shape:
            return
        if tensor.dtype not in TRAINABLE:
            self.problems.append(f"{name} is {tensor.dtype}; dequantise it to bfloat16, float16 or float32 first")
            return
        for _, region, view in self.targets[own_name]:
            if not is_repeated:
                view.copy_(tensor[region])
            elif not torch.equal(view, tensor[region].to(view)):
                cause = "config.json ties the output layer to the embedding" if name in self.tied else "it came twice"
                self.problems.append(f"{name} differs from the values that came before it, and {cause}")

    def _unused_names(self) -> set[str]:
        """Those that a complete model of theirs may have, and that this model has no place for."""
        architecture, names = self.model.architecture, {name for name, shape in self.found.items() if not all(shape)}
        for family in self.model.family.spellings():
            depths = max(mtp_layers_in(architecture, family, self.found), self.ours.mtp_num_layers)
            links = links_of(architecture, family, architecture.slots, depths)
            names |= {name for key, link in links.items() if key.startswith("mtp.") for name in link.their_shapes}
            names |= {name for name in self.found if name.startswith(family.dropped) or name.endswith(RECOMPUTED)}
            names |= mtp_copies(architecture, family, depths).keys()
        return names - self.shapes.keys()

    def finish(self, partial: bool) -> None:
        failure, fix = "The tensors are not those of the model", "Those that fit have been loaded."
        if self.problems:
            raise CheckpointError(f"{failure}: {self.problems[0]}. {fix}")
        unused = self._unused_names()
        found = {name: shape for name, shape in self.found.items() if name not in unused}
        expected = {name: self.shapes[name] for name in found if name in self.shapes}
        for key in () if partial else self.needed:
            spellings = [links[key].their_shapes for links in self.all_links]
            expected |= max(spellings, key=lambda names: sum(name in found for name in names) / len(names))
        check_shapes(found, expected, failure, f"{fix} To load only some of the weights, pass partial=True.")


@torch.no_grad()
def load_weights(
    model: Model,
    source: Folder | NamedTensors,
    *,
    config_folder: Folder | None = None,
    partial: bool = False,
    ignore: str | Sequence[str] = (),
) -> None:
    """From a Hugging Face folder, or from (name, whole tensor) pairs in any order. All ranks must call it.

    `config_folder` describes a model that has not been built or loaded from a folder. Weights whose names here begin
    with one of `ignore` stay as they are. The master weights of the model's optimizers follow the new values.
    """
    chunks = chunk_list(model)
    optimizers = optimizers_of(chunks)
    require_on_device("load_weights", chunks, optimizers)
    if isinstance(source, str | os.PathLike):
        if partial or config_folder is not None:
            raise ConfigError("partial and config_folder are for loading from an iterator; drop them for a folder")
        options = describe(chunks, source).options
        hugging_face.load_weights(chunks, options.load, options, prefixes(ignore))
        receiver = None
    else:
        receiver = _Receiver(chunks, describe(chunks, config_folder), prefixes(ignore))
        # Faults are reported only at the end, since the iterator may itself hold collectives.
        for name, tensor in source.items() if isinstance(source, Mapping) else source:
            receiver.take(name, tensor)
    for optimizer in optimizers:
        optimizer.reload_model_params()
    if receiver is not None:
        with ranks.together("load the weights"):
            receiver.finish(partial)
