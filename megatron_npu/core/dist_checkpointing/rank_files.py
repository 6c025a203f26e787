"""Reads the weights of upstream's `torch` format, one `torch.save` per model shard, as chunks of global tensors."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import latent_attention, peft_layers, pickles, ranks, upstream
from megatron_npu.core.dist_checkpointing.boxes import Index
from megatron_npu.core.dist_checkpointing.directory import RANK_FILE, damaged
from megatron_npu.core.dist_checkpointing.latent_attention import Part
from megatron_npu.core.dist_checkpointing.storage import EntryId, StoredTensor
from megatron_npu.core.parameters.adapter import B_SUFFIX
from megatron_npu.core.runtime.stage_placement import StagePlacement, VShapedPlacement
from megatron_npu.errors import CheckpointError

_MODEL = re.compile(r"model(\d*)")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_SPLIT_ON_OUT = re.compile(
    r"(.*\.)?(word_embeddings|output_layer|eh_proj|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)"
)
_SPLIT_ON_IN = re.compile(r".*\.linear_(proj|fc2)\.weight")
_GATE_FLAGS = ("swiglu", "geglu", "gelu_tanh", "quick_geglu", "gated_linear_unit")
_GATED = re.compile(r".*\.linear_fc1\.(weight|bias)")
_LEGACY_GROUPED = re.compile(r"(.*\.experts)\.weight([12])")
_SEQUENTIAL = re.compile(r"(?P<owner>.*\.experts)\.local_experts\.(?P<expert>\d+)\.(?P<name>.*)")
_ENGINE_GROUPED = re.compile(r"(?P<owner>.*\.experts)\.(?P<name>linear_fc[12]\.(weight|bias))(?P<expert>\d+)")


class _Place(NamedTuple):
    """The tensor-parallel, pipeline and expert-parallel ranks that wrote a file."""

    tensor: int
    stage: int
    expert: int


class RankFiles:
    """Acts as both a `Directory` and a `Reader`. Files are memory-mapped, so a rank reads only what it copies."""

    is_upstream = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = sorted(path.glob(f"mp_rank_*/{RANK_FILE}"))
        self._first = _open(self._files[0])
        self._args: Any = self._first.get("args")
        if not isinstance(self._args, argparse.Namespace):
            raise damaged(self._files[0], "it has no `args`, which say how the model was cut")
        self.tensors: dict[str, StoredTensor] = {}
        self.objects: set[str] = set()
        self._chunks: dict[EntryId, Tensor] = {}
        self.adapters: dict[str, dict[Index, peft_layers.Piece]] = {}  # by module, and by offset in its weight

    @property
    def has_adapters(self) -> bool:
        """Only the first file is looked at."""
        models = (model for key, model in self._first.items() if _MODEL.fullmatch(key) and isinstance(model, dict))
        return any(peft_layers.is_factor(name) for model in models for name in model)

    def read_common(self) -> dict[str, Any]:
        return {key: value for key, value in self._first.items() if not _MODEL.fullmatch(key) and key != "optimizer"}

    def check_own_share(self) -> None:
        """Verify the checksums of this rank's share of the files, so that each file is verified by one rank."""
        for file in self._files[ranks.rank() :: ranks.count()]:
            if not pickles.zip_is_intact(file):
                raise damaged(file, "it fails its checksum")

    def index(self) -> "RankFiles":
        """Fill `tensors` and `adapters`."""
        places = self._places()
        states = {place: self._first if file == self._files[0] else _open(file) for place, file in places.items()}
        layers_before = 0
        for key, stage in self._stages_in_order(1 + max(place.stage for place in places)):
            shards = {
                place: self._weights(states[place], key, places[place]) for place in places if place.stage == stage
            }
            # No-op layers have no weights, and so take no number.
            slots = {int(match[1]) for shard in shards.values() for name in shard if (match := _LAYER.fullmatch(name))}
            numbers = {slot: layers_before + count for count, slot in enumerate(sorted(slots))}
            layers_before += len(slots)
            for place, shard in shards.items():
                factors = {}
                for name, tensor in shard.items():
                    if match := _LAYER.fullmatch(name):
                        name = f"decoder.layers.{numbers[int(match[1])]}.{match[2]}"
                    if peft_layers.is_factor(name):
                        factors[name] = tensor
                        continue
                    for part in self._parts(name, tensor, place):
                        self._add_chunk(*part)
                self._add_adapters(factors, place, places[place])
        return self

    def read(self, entries: Iterable[EntryId]) -> Iterator[tuple[EntryId, Any]]:
        return ((entry, self._chunks[entry]) for entry in entries)

    def _flag(self, name: str, default: Any = None) -> Any:
        value = getattr(self._args, name, None)
        return default if value is None else value

    def _places(self) -> dict[_Place, Path]:
        tp, pp, ep = (self._flag(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline", "expert"))
        self._tp, self._etp = tp, self._flag("expert_tensor_parallel_size", tp)
        places = {}
        for file in self._files:
            numbers = file.parent.name.split("_")[2:]
            if len(numbers) != 1 + (pp > 1) + (ep > 1) or not all(number.isdecimal() for number in numbers):
                raise damaged(file, f"its folder's name does not fit the stored layout, TP={tp} PP={pp} EP={ep}")
            places[_Place(int(numbers[0]), int(numbers[1]) if pp > 1 else 0, int(numbers[-1]) if ep > 1 else 0)] = file
        # Not every combination has a file: with expert TP below TP, the expert rank follows the tensor rank.
        for stage in range(pp):
            for axis, size in (("tensor", tp), ("expert", ep)):
                found = {getattr(place, axis) for place in places if place.stage == stage}
                if lacking := set(range(size)) - found:
                    raise CheckpointError(
                        f"{self.path} was saved at TP={tp} PP={pp} EP={ep}, and has no {RANK_FILE} for {axis} rank "
                        f"{min(lacking)} of pipeline rank {stage}. Copy every node's mp_rank folders into it."
                    )
        return places

    def _stages_in_order(self, pipeline_size: int) -> Iterator[tuple[str, int]]:
        """Each model chunk's key and pipeline rank, from the first layer to the last."""
        chunks = sorted((int(match[1] or 0), key) for key in self._first if (match := _MODEL.fullmatch(key)))
        if not chunks:
            raise damaged(self._files[0], "it holds no `model`")
        placement = VShapedPlacement if self._flag("schedules_method") == "dualpipev" else StagePlacement
        return ((chunks[chunk][1], rank) for rank, chunk in placement(pipeline_size, len(chunks)).holders)

    def _weights(self, state: dict[str, Any], key: str, file: Path) -> dict[str, Tensor]:
        if not isinstance(model := state.get(key), dict) or "language_model" in model:
            raise damaged(file, f"`{key}` is not the state dict of a Megatron Core model")
        is_tied = self._flag("untie_embeddings_and_output_weights") is False
        return {
            peft_layers.unwrapped(name): tensor
            for name, tensor in model.items()
            if isinstance(tensor, Tensor)
            and not upstream.is_extra_state(name)
            and not (is_tied and peft_layers.unwrapped(name) == "output_layer.weight")
        }

    def _add_adapters(self, factors: dict[str, Tensor], place: _Place, file: Path) -> None:
        """Factors are kept for each shard of a weight, because those that should be replicas may differ."""
        for name, a, b in peft_layers.pairs(factors, lambda: self._own_experts(place)[1], self._args, file):
            shard = torch.empty(len(b), a.shape[1], device="meta")
            for key, shape, offset, part in self._parts(name, shard, place):
                module, first = key.removesuffix(".weight"), int(part.storage_offset()) // a.shape[1]
                piece = peft_layers.Piece(shape, a, b[first : first + part.shape[-2]])
                self.adapters.setdefault(module, {}).setdefault(offset, piece)
                # An empty entry, so that a strict load which knows nothing of adapters is refused.
                self.tensors[module + B_SUFFIX] = StoredTensor((0,), b.dtype, [])

    def _parts(self, name: str, tensor: Tensor, place: _Place) -> Iterator[Part]:
        """Where a rank's tensor lies in our global tensors."""
        is_latent = self._flag("multi_latent_attention")
        if is_latent and (parts := latent_attention.parts(name, tensor, place.tensor, self._args)):
            yield from parts
        elif match := _LEGACY_GROUPED.fullmatch(name):
            # The stored shapes mislead: the memory is [experts, in, out].
            _, count = self._own_experts(place)
            shape = (count, tensor.shape[0], -1) if match[2] == "1" else (count, -1, tensor.shape[1])
            for local, matrix in enumerate(tensor.reshape(shape)):
                yield from self._expert_parts(f"{match[1]}.experts.linear_fc{match[2]}.weight", matrix.T, local, place)
        elif match := _SEQUENTIAL.fullmatch(name) or _ENGINE_GROUPED.fullmatch(name):
            stacked = f"{match['owner']}.experts.{match['name']}"
            yield from self._expert_parts(stacked, tensor, int(match["expert"]), place)
        else:
            yield from self._share(name, tensor, place.tensor, self._tp)

    def _own_experts(self, place: _Place) -> tuple[int, int]:
        """The number of the first expert that this rank holds, and how many it holds."""
        rank, size = place.expert, self._flag("expert_model_parallel_size", 1)
        if self._flag("moe_tp_extend_ep"):
            rank, size = rank * self._tp + place.tensor, size * self._tp
        count = self._flag("num_experts", 0) // size
        if not count:
            raise damaged(self._files[0], "it holds experts, and its `args` do not give their number")
        return rank * count, count

    def _expert_parts(self, name: str, tensor: Tensor, local: int, place: _Place) -> Iterator[Part]:
        size, number = 1 if self._flag("moe_tp_extend_ep") else self._etp, self._own_experts(place)[0] + local
        return self._share(name, tensor, place.tensor % size, size, (number,), (self._flag("num_experts"),))

    def _share(self, name: str, tensor: Tensor, rank: int, size: int, at: Index = (), of: Index = ()) -> Iterator[Part]:
        """The shard held by TP rank `rank` of `size`. For an expert, `at` is its index in a stack of shape `of`."""
        axis = 0 if _SPLIT_ON_OUT.fullmatch(name) else 1 if _SPLIT_ON_IN.fullmatch(name) else None
        shape, pieces = list(tensor.shape), [((0,) * tensor.dim(), tensor)]
        if axis is not None and size > 1:
            shape[axis] *= size
            is_gated = _GATED.fullmatch(name) and any(map(self._flag, _GATE_FLAGS))
            pieces = [
                (tuple((half * size + rank) * part.shape[axis] * (d == axis) for d in range(part.dim())), part)
                for half, part in enumerate(tensor.chunk(2 if is_gated else 1, axis))
            ]
        for offset, part in pieces:
            yield Part(name, (*of, *shape), (*at, *offset), part[(None,) * len(at)])

    def _add_chunk(self, name: str, shape: Index, offset: Index, chunk: Tensor) -> None:
        stored = self.tensors.setdefault(name, StoredTensor(shape, chunk.dtype, []))
        if stored.shape != shape:
            raise damaged(self.path, f"its files disagree on the shape of '{name}'")
        if (name, offset) not in self._chunks:  # else a replica
            self._chunks[name, offset] = chunk
            stored.chunks.append((offset, tuple(chunk.shape)))


def _open(file: Path) -> dict[str, Any]:
    try:
        state = pickles.loads_foreign(file)
    except Exception as error:
        raise damaged(file, pickles.explain(error)) from error
    if not isinstance(state, dict):
        raise damaged(file, "it is not a checkpoint's dict")
    return state
