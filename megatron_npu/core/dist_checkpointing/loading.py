"""Loading: match the request with what is stored, copy the overlaps, and rebuild the request's structure."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_npu.core.dist_checkpointing import nesting, ranks, upstream
from megatron_npu.core.dist_checkpointing.boxes import Index, ShardView, boxes_of, find_miscovered
from megatron_npu.core.dist_checkpointing.directory import INDEX, MARKER, Directory, damaged, holds_rank_files
from megatron_npu.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    is_main_replica,
)
from megatron_npu.core.dist_checkpointing.rank_files import RankFiles
from megatron_npu.core.dist_checkpointing.storage import EntryId, Reader
from megatron_npu.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron_npu.core.dist_checkpointing.upstream import Source
from megatron_npu.core.dist_checkpointing.validation import StrictHandling
from megatron_npu.errors import CheckpointError

_LEFT_OUT = LocalNonpersistentObject(nesting.ABSENT)


@dataclass
class _BuiltFactory(ShardedBase):
    factory: ShardedTensorFactory
    parts: Any


class _Copy(NamedTuple):
    """One overlap of a stored chunk with a requested box."""

    chunk_shape: Index
    within_chunk: tuple[slice, ...]
    target: torch.Tensor


def load(
    state: ShardedStateDict, path: Path, strategy: TorchDistLoadShardedStrategy, strict: StrictHandling
) -> tuple[StateDict, set[str], set[str]]:
    """The loaded state, the keys that no rank asked for (if `strict` needs them), and those that are not stored."""
    action = f"load the checkpoint {path}"
    with ranks.together(action):
        directory = open_directory(path)
        if isinstance(directory, RankFiles):
            directory.check_own_share()
        checkpoint = _Checkpoint(directory)
        common = checkpoint.directory.read_common()
        request = nesting.map_leaves(_prepare, state)
        requested = {_stored_name(shard) for shard in _shards(request)}
        unexpected = {name for name in requested if not checkpoint.holds(name)}
        # A factory is loaded whole or not at all.
        request = nesting.map_leaves(
            lambda leaf: _LEFT_OUT if any(_stored_name(shard) in unexpected for shard in _shards(leaf)) else leaf,
            request,
        )
    missing: set[str] = set()
    if strict.needs_missing_keys:
        missing = ranks.decide_on_first(
            action, requested, lambda requests: [checkpoint.not_among(set().union(*requests))] * len(requests)
        )
    # No tensor changes until every rank knows that its request fits.
    with ranks.together(action):
        strict.report(path, missing, unexpected)
        tensors = [shard for shard in _shards(request) if isinstance(shard, ShardedTensor)]
        for shard in tensors:
            checkpoint.check_shape(shard)
        boxes = [box for shard in tensors for box in boxes_of(shard)]
    own_boxes, share = strategy.choose_reads(boxes)
    with ranks.together(action):
        checkpoint.read_into(own_boxes)
        objects = checkpoint.read_objects([shard for shard in _shards(request) if isinstance(shard, ShardedObject)])
    share()
    with ranks.together(action):
        loaded = nesting.fill(request, common, lambda leaf: _loaded_value(leaf, objects))
    return loaded, missing, unexpected


def open_directory(path: Path) -> Directory | RankFiles:
    return RankFiles(path) if not (path / MARKER).exists() and holds_rank_files(path) else Directory.open(path)


def open_reader(directory: Directory | RankFiles) -> Reader | RankFiles:
    return directory.index() if isinstance(directory, RankFiles) else Reader(directory)


def _prepare(leaf: Any) -> Any:
    if isinstance(leaf, ShardedTensorFactory):
        return _BuiltFactory(leaf, nesting.map_leaves(_prepare, leaf.build()))
    if isinstance(leaf, ShardedTensor) and leaf.data is not None and leaf.data.is_meta:
        raise CheckpointError(f"Cannot load '{leaf.key}' into a tensor on the meta device. Allocate it first.")
    if isinstance(leaf, ShardedTensor) and leaf.data is None:
        return replace(leaf, data=torch.empty(leaf.data_shape, dtype=leaf.dtype, device="cpu"))
    return leaf


def _shards(request: Any) -> Iterator[ShardedTensor | ShardedObject]:
    for leaf in nesting.leaves(request):
        if isinstance(leaf, _BuiltFactory):
            yield from _shards(leaf.parts)
        elif isinstance(leaf, ShardedTensor | ShardedObject):
            yield leaf


def _stored_name(shard: ShardedTensor | ShardedObject) -> str:
    return shard.unique_key if isinstance(shard, ShardedObject) else shard.key


def _loaded_value(leaf: Any, objects: dict[str, Any]) -> Any:
    if isinstance(leaf, _BuiltFactory):
        return leaf.factory.merge_fn(nesting.map_leaves(lambda part: _loaded_value(part, objects), leaf.parts))
    if isinstance(leaf, ShardedTensor):
        return leaf.data
    if isinstance(leaf, ShardedObject):
        return objects[leaf.unique_key]
    return leaf.unwrap() if isinstance(leaf, LocalNonpersistentObject) else nesting.ABSENT


class _Checkpoint:
    """A checkpoint's contents under the names that a request may use."""

    def __init__(self, directory: Directory | RankFiles) -> None:
        self.directory = directory
        self.reader = open_reader(directory)
        as_stored = {key: Source(key) for key in self.reader.tensors}
        shapes = {key: tensor.shape for key, tensor in self.reader.tensors.items()}
        self.named = dict(upstream.translate(shapes)) if directory.is_upstream else as_stored
        self.sources = self.named | as_stored
        self.zeros = upstream.implied_zeros(self.sources) if directory.is_upstream else set()
        self._bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def holds(self, name: str) -> bool:
        return name in self.sources or name in self.zeros or name in self.reader.objects

    def not_among(self, requested: set[str]) -> set[str]:
        tensors = {name for name, source in self.named.items() if requested.isdisjoint((name, source.key))}
        return tensors | {key for key in self.reader.objects - requested if not upstream.is_extra_state(key)}

    def check_shape(self, shard: ShardedTensor) -> None:
        if shard.key in self.zeros:
            return
        source = self.sources[shard.key]
        stored, wanted = list(self.reader.tensors[source.key].shape[len(source.layer) :]), list(shard.global_shape)
        if stored == wanted:
            return
        message = f"'{shard.key}' has shape {stored} in the checkpoint {self.directory.path}, and {wanted} here."
        if not shard.allow_shape_mismatch or len(stored) != len(wanted):
            raise CheckpointError(f"{message} Load it with the model settings that it was saved with.")
        if is_main_replica(shard.replica_id) and not any(shard.global_offset) and 0 not in shard.data_shape:
            warnings.warn(
                f"{message} What is stored in excess is ignored, and what is lacking is zeroed.", stacklevel=2
            )

    def read_into(self, boxes: list[ShardView]) -> None:
        copies: dict[EntryId, list[_Copy]] = {}
        for box in boxes:
            for entry, copy in self._plan(box):
                copies.setdefault(entry, []).append(copy)
        for entry, chunk in self.reader.read(copies):
            for chunk_shape, within_chunk, target in copies[entry]:
                if not isinstance(chunk, torch.Tensor) or chunk.shape != chunk_shape:
                    raise damaged(self.directory.path / INDEX, f"it does not describe the data of '{entry[0]}'")
                target.copy_(chunk[within_chunk])

    def read_objects(self, shards: list[ShardedObject]) -> dict[str, Any]:
        entries = self.reader.read({(shard.unique_key, None) for shard in shards})
        return {key: value for (key, _), (value,) in entries}

    def _plan(self, box: ShardView) -> list[tuple[EntryId, _Copy]]:
        """The copies that fill `box`. If it reaches beyond what is stored, it is zeroed first."""
        if box.shard.key in self.zeros:
            box.data.zero_()
            return []
        key, layer = self.sources[box.shard.key]
        stored, data = self.reader.tensors[key], box.data[(None,) * len(layer)]
        start = np.array((*layer, *box.offset), dtype=np.int64)
        stop = np.minimum(start + np.array(data.shape, dtype=np.int64), np.array(stored.shape, dtype=np.int64))
        stored_part = tuple(np.maximum(stop - start, 0).tolist())
        if stored_part != data.shape:
            data.zero_()

        chunk_starts, chunk_stops = self._chunk_bounds(key)
        lows, highs = np.maximum(chunk_starts, start), np.minimum(chunk_stops, stop)
        copies: list[tuple[EntryId, _Copy]] = []
        overlaps = []
        for hit in np.flatnonzero((lows < highs).all(axis=1)):
            (offset, shape), low, high = stored.chunks[hit], lows[hit], highs[hit]
            within_chunk, within_box = (_slices(low - origin, high - origin) for origin in (chunk_starts[hit], start))
            copies.append(((key, offset), _Copy(shape, within_chunk, data[within_box])))
            overlaps.append((tuple(low.tolist()), tuple((high - low).tolist())))
        if flaw := find_miscovered((tuple(start.tolist()), stored_part), overlaps):
            raise damaged(self.directory.path / INDEX, f"{flaw[1]} chunks hold element {list(flaw[0])} of '{key}'")
        return copies

    def _chunk_bounds(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Where the chunks start and stop, each [chunks, axes]."""
        if key not in self._bounds:
            shape, _, chunks = self.reader.tensors[key]
            extents = np.array(chunks, dtype=np.int64).reshape(len(chunks), 2, len(shape))
            self._bounds[key] = extents[:, 0], extents.sum(axis=1)
        return self._bounds[key]


class WholeTensors:
    """The tensors of any checkpoint that `load` reads, under our names, one at a time and with no collective."""

    def __init__(self, path: Path) -> None:
        self._checkpoint = _Checkpoint(open_directory(path))
        stored, named = self._checkpoint.reader.tensors, self._checkpoint.named
        self.shapes = {name: tuple(stored[key].shape[len(layer) :]) for name, (key, layer) in named.items()}
        self._dtypes = {name: stored[key].dtype for name, (key, _) in named.items()}

    def read(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape = self.shapes[name]
        whole = torch.empty(shape, dtype=dtype or self._dtypes[name], device="cpu")
        self._checkpoint.read_into(
            boxes_of(ShardedTensor(name, whole, whole.dtype, shape, shape, (0,) * len(shape), None))
        )
        return whole


def _slices(starts: np.ndarray, stops: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, starts.tolist(), stops.tolist()))
