"""A model's weights under Hugging Face's names, from memory: as an iterator, or into a folder."""

import collections
import itertools
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.lora import LowRank, base_entries, lora_config_of
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.errors import ConfigError
from megatron_npu.library.chunks import Model, chunk_list, has_adapters_off, optimizers_of
from megatron_npu.library.description import Folder, describe
from megatron_npu.library.gathering import Gatherer, Request
from megatron_npu.library.loading import prefixes
from megatron_npu.library.offloading import is_offloaded, require_on_device
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.exporting import exported_depths, exported_links
from megatron_npu.training.hugging_face.families.rules import OUTPUT
from megatron_npu.training.hugging_face.loading import shards_of
from megatron_npu.training.hugging_face.lora.sources import factor_keys
from megatron_npu.training.hugging_face.tensors import Link, check_shapes
from megatron_npu.training.hugging_face.writing import Contents, write_folder

_LEAST_BUFFER, _MOST_BUFFER = 2**10, 2**28  # bytes
_EMBEDDING = "embedding.word_embeddings.weight"


class _Unit(NamedTuple):
    """What is assembled at one time: a weight of ours, or one expert's part of it, and any LoRA factors."""

    link: Link
    requests: list[Request]


class _Stream:
    def __init__(self, model: Model, config_folder: Folder | None, in_memory: bool, ignore: tuple[str, ...]) -> None:
        chunks = chunk_list(model)
        require_on_device("streaming the weights", chunks)
        # `offload` moves all of a chunk's weights together, so one of them stands for all.
        self._first_weights = [next(chunk.parameters(), None) for chunk in chunks]
        self._steps = {optimizer: optimizer.steps for optimizer in optimizers_of(chunks)}
        self.description = describe(chunks, config_folder)
        self.config, ours = self.description.config, self.description.architecture
        self.depths = 0 if in_memory else exported_depths(self.config, ours.mtp_num_layers)
        ignore += tuple(f"mtp.layers.{depth}." for depth in range(self.depths, ours.mtp_num_layers))
        family = self.config.family.in_memory() if in_memory else self.config.family
        links = exported_links(self.config.architecture, family, ours.slots, self.depths)
        if in_memory and not ours.untie_embeddings_and_output_weights:  # a state dict has it under both names
            links.append((_EMBEDDING, Link.whole(OUTPUT, dict(links)[_EMBEDDING].shape)))
        links = [(key, link) for key, link in links if not key.startswith(ignore)]

        states = [chunk.sharded_state_dict() for chunk in chunks]
        if has_adapters_off(chunks):
            states = list(map(base_entries, states))
        self.gatherer = Gatherer([shard for shard in shards_of(states) if not shard.key.startswith(ignore)])
        check_shapes(
            {key: shape for key, shape in self.gatherer.shapes.items() if not is_factor(key)},
            {key: link.shape for key, link in links},
            f"The model cannot be streamed as {family.model_type}",
            "To leave out weights of your own, give the beginnings of their names as `ignore`.",
        )
        self.scale = lora.scale if (lora := lora_config_of(chunks)) else 0.0
        factors = factor_keys(self.gatherer.shapes)
        self.units = [
            _Unit(part, [Request(each, experts) for each in (key, *factors.get(key.removesuffix(".weight"), ()))])
            for key, link in links
            for experts, part in link.by_expert()
        ]

    @property
    def contents(self) -> Contents:
        dtypes = (self.gatherer.dtypes[unit.requests[0].key] for unit in self.units)
        pairs = zip(self.units, dtypes, strict=True)
        return {name: (shape, dtype) for unit, dtype in pairs for name, shape in unit.link.their_shapes.items()}

    def _bytes(self, request: Request) -> int:
        return self.gatherer.size(request) * self.gatherer.dtypes[request.key].itemsize

    def _working_bytes(self, unit: _Unit) -> int:
        weight, *factors = unit.requests
        copies = 0 if unit.link.is_plain else self._bytes(weight)
        if not factors:
            return self._bytes(weight) + copies
        # Merging holds one matrix and its factors in fp32, and their result.
        matrix = self.gatherer.size(weight) // len(weight.experts or [None])
        merging = sum(map(self._bytes, factors)) + 4 * (2 * matrix + sum(map(self.gatherer.size, factors)))
        return self._bytes(weight) + max(copies, merging)

    def least_bytes(self) -> int:
        """Beside the buffer. The caller's loop still holds the last tensor while the next one is assembled."""
        held = [0, *(self._bytes(unit.requests[0]) for unit in self.units)]
        return max((last + self._working_bytes(unit) for last, unit in zip(held, self.units, strict=False)), default=0)

    def tensors(self, max_bytes: int | None) -> Iterator[tuple[str, Tensor]]:
        max_bytes = _least_of_ranks(max_bytes)
        room = _MOST_BUFFER if max_bytes is None else min(max_bytes - self.least_bytes(), _MOST_BUFFER)
        if room < _LEAST_BUFFER:
            raise ConfigError(
                f"max_bytes is {max_bytes}, which cannot hold this model's largest tensors, and each is yielded whole; "
                f"raise it to {self.least_bytes() + _LEAST_BUFFER} or more"
            )
        wholes = self.gatherer.gather([request for unit in self.units for request in unit.requests], int(room))
        return itertools.chain.from_iterable(self._taken_apart(unit, wholes) for unit in self.units)

    def _require_same_weights(self) -> None:
        """The stream reads the model's own memory, at the time that each tensor is asked for."""
        if any(map(is_offloaded, self._first_weights)):
            raise ConfigError("the weights were offloaded before their stream had ended; iterate to its end first")
        if any(optimizer.steps != steps for optimizer, steps in self._steps.items()):
            raise ConfigError("the optimizer made a step before the stream had ended; iterate to its end first")

    def _taken_apart(self, unit: _Unit, wholes: Iterator[Tensor]) -> Iterator[tuple[str, Tensor]]:
        self._require_same_weights()
        # Merged as `convert` does it, on whole matrices, since a product of shards could round otherwise.
        whole = next(wholes)
        if len(unit.requests) > 1:
            LowRank(next(wholes), next(wholes), self.scale).add_to_(whole)
        for name, part in zip(unit.link.their_shapes, unit.link.take_apart(whole), strict=True):
            is_view = part.untyped_storage() is whole.untyped_storage() and not unit.link.is_plain
            yield name, part.clone(memory_format=torch.contiguous_format) if is_view else part


def _least_of_ranks(max_bytes: int | None) -> int | None:
    """Ranks may have different amounts of free memory, but all must cut the transfers alike."""
    bounds = [bound for bound in ranks.gather_on_all(max_bytes) if bound is not None]
    if others := [bound for bound in bounds if not isinstance(bound, numbers.Real)]:
        raise ConfigError(f"max_bytes is {others[0]!r}; give a number of bytes, such as 2 * 2**30")
    return min(bounds, default=None)


@torch.inference_mode(False)  # the stream may be consumed outside that mode, and then writes to its buffer
def stream_weights(
    model: Model,
    max_bytes: int | None = None,
    *,
    in_memory_names: bool = False,
    config_folder: Folder | None = None,
    ignore: str | Sequence[str] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Each whole tensor under its Hugging Face name, with LoRA merged. All ranks must iterate to the end.

    The tensors are new ones, on the device. While the caller keeps only the latest, the stream adds at most
    `max_bytes` to a rank's memory. The names are those of a model's files, or with `in_memory_names` those of
    transformers' `state_dict()`.
    """
    return _Stream(model, config_folder, in_memory_names, prefixes(ignore)).tensors(max_bytes)


def save_weights(
    model: Model,
    folder: Folder,
    max_bytes: int | None = None,
    *,
    config_folder: Folder | None = None,
    ignore: str | Sequence[str] = (),
) -> None:
    """Write a Hugging Face folder, with LoRA merged. All ranks must call it, and the first one writes."""
    stream = _Stream(model, config_folder, False, prefixes(ignore))
    config = assets.with_dtype(stream.config.config, chunk_list(model)[0].config.params_dtype)
    if (mtp := stream.config.family.mtp) and mtp.key and (stream.depths or config.get(mtp.key)):
        config = config | {mtp.key: stream.depths}
    tensors = stream.tensors(max_bytes)
    with ranks.together(f"save the weights to {folder}"):
        try:
            if ranks.rank() == 0:
                values = (tensor.cpu() for _, tensor in tensors)
                write_folder(Path(folder).resolve(), stream.contents, values, stream.description.files, config)
        finally:  # also after a failure, since the other ranks wait in the stream's collectives
            collections.deque(tensors, maxlen=0)
