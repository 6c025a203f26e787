"""Saving in three steps: all ranks plan, each rank writes its payload, and all ranks publish the checkpoint."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron_npu.core.dist_checkpointing import directory, nesting, pickles, ranks, staging, storage
from megatron_npu.core.dist_checkpointing.boxes import Extent, Index, ShardView, boxes_of, find_miscovered
from megatron_npu.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from megatron_npu.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron_npu.errors import CheckpointError, DivergenceError

_unpublished: "weakref.WeakValueDictionary[Path, Save]" = weakref.WeakValueDictionary()


class _Part(NamedTuple):
    """The shape of a tensor, or of an array of objects (which has no dtype), and the chunks written of it."""

    shape: Index
    dtype: torch.dtype | None
    chunks: list[Extent]


class Save:
    """Constructing it and `publish` are collective. `write` is not, and may run in another thread."""

    def __init__(
        self,
        state: ShardedStateDict,
        path: Path,
        strategy: TorchDistSaveShardedStrategy,
        check_coverage: bool,
        snapshot: bool,
        require_finite: bool = False,
    ) -> None:
        self._require_finite = require_finite
        self._staged: dict[storage.EntryId, torch.Tensor] = {}
        self.path = path.absolute()
        self._action = f"save a checkpoint to {path}"
        self._payload = self.path / directory.payload_name(ranks.rank())
        self._entries: dict[storage.EntryId, torch.Tensor | bytes] = {}
        self._spans: dict[storage.EntryId, storage.Span] | None = None
        self._failure: Exception | None = None

        parts: dict[str, _Part] = {}
        with ranks.together(self._action):
            if self.path in _unpublished:
                raise CheckpointError(f"A save to {path} is still under way. Finalise it, or save to another folder.")
            boxes = self._collect(state, parts)
            if ranks.rank() == 0:
                directory.check_is_free(self.path)
                common = nesting.common_part(state)
                self._common = pickles.dumps(
                    {} if common is nesting.ABSENT else common, "the state that is not sharded"
                )
        for box in strategy.choose_writes(boxes):
            parts[box.shard.key].chunks.append((box.offset, tuple(box.data.shape)))
            self._entries[box.shard.key, box.offset] = box.data
        ranks.run_on_first(self._action, parts, functools.partial(self._begin, check_coverage))
        with ranks.together(self._action):
            if snapshot:
                self._staged = staging.copy_to_host(
                    {entry: value for entry, value in self._entries.items() if not isinstance(value, bytes)}
                )
                self._entries.update(self._staged)
        _unpublished[self.path] = self

    def _begin(self, check_coverage: bool, parts_by_rank: list[dict[str, _Part]]) -> None:
        self._tensors = _join(parts_by_rank, check_coverage)
        directory.begin(self.path)

    def _collect(self, state: ShardedStateDict, parts: dict[str, _Part]) -> list[ShardView]:
        """Describe every shard in `parts`, serialise the objects, and return the boxes of the tensors."""
        boxes = []
        for shard in _shards(state):
            dtype = shard.dtype if isinstance(shard, ShardedTensor) else None
            part = _add(parts, shard.key, _Part(tuple(map(int, shard.global_shape)), dtype, []))
            if isinstance(shard, ShardedTensor):
                if shard.data is None or shard.data.is_meta:
                    raise CheckpointError(f"Cannot save '{shard.key}', because it has no data.")
                boxes += boxes_of(shard)
            elif is_main_replica(shard.replica_id):
                part.chunks.append((tuple(shard.global_offset), (1,) * len(part.shape)))
                self._entries[shard.unique_key, None] = pickles.dumps([shard.data], f"'{shard.key}'")
        return boxes

    def write(self) -> None:
        """Write this rank's payload. A failure is raised later, by `publish`, on every rank."""
        try:
            spans = {}
            if self._entries:
                self.path.mkdir(parents=True, exist_ok=True)
                spans = storage.write_payload(self._payload, self._checked_entries())
            self._spans = spans
        except Exception as error:
            self._failure = error
        finally:
            if self._staged:
                staging.give_back(self._staged)
            self._entries, self._staged = {}, {}

    def _checked_entries(self) -> Iterator[tuple[storage.EntryId, torch.Tensor | bytes]]:
        for entry, value in self._entries.items():
            if self._require_finite and isinstance(value, torch.Tensor) and not _is_finite(value):
                raise DivergenceError(
                    f"'{entry[0]}' holds NaN or infinity, and state that is not finite is never saved, so there is no "
                    f"checkpoint in {self.path}. Resume from an earlier one, with a lower learning rate."
                )
            yield entry, value

    def publish(self) -> None:
        _unpublished.pop(self.path, None)
        try:
            with ranks.together(self._action):
                if isinstance(self._failure, DivergenceError):
                    raise self._failure
                if self._spans is None:
                    raise CheckpointError(
                        f"Cannot write {self._payload}: {self._failure or 'the request was never run'}. The checkpoint "
                        "was not saved; check the free space and the permissions there, and save again."
                    ) from self._failure
        except (CheckpointError, DivergenceError):
            # On a full disk, what was written would leave no room for the next save.
            with ranks.together(self._action), contextlib.suppress(OSError):
                self._payload.unlink()
            raise
        ranks.run_on_first(self._action, self._spans, self._write_index)

    def _write_index(self, spans_by_rank: list[dict[storage.EntryId, storage.Span]]) -> None:
        storage.check_payloads_arrived(self.path, spans_by_rank)
        index = storage.build_index(self._tensors, spans_by_rank)
        directory.publish(self.path, {directory.COMMON: self._common, directory.INDEX: index})


def _is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        return True
    # The sum is the fastest test, but it can overflow although every element is finite.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _shards(tree: Any) -> Iterator[ShardedTensor | ShardedObject]:
    for leaf in nesting.leaves(tree):
        if isinstance(leaf, ShardedTensorFactory):
            yield from _shards(leaf.build())
        elif isinstance(leaf, ShardedTensor | ShardedObject):
            yield leaf


def _add(parts: dict[str, _Part], key: str, part: _Part) -> _Part:
    known = parts.setdefault(key, _Part(part.shape, part.dtype, []))
    if (known.shape, known.dtype) != (part.shape, part.dtype):
        first, second = (f"{list(each.shape)} of {each.dtype or 'objects'}" for each in (known, part))
        raise CheckpointError(f"The shards of '{key}' disagree on the whole: one says {first}, another {second}.")
    known.chunks.extend(part.chunks)
    return known


def _join(parts_by_rank: list[dict[str, _Part]], check_coverage: bool) -> dict[str, storage.StoredTensor]:
    wholes: dict[str, _Part] = {}
    for parts in parts_by_rank:
        for key, part in parts.items():
            _add(wholes, key, part)
    for key, (shape, _, chunks) in wholes.items():
        if check_coverage and (flaw := find_miscovered(((0,) * len(shape), shape), chunks)):
            element, count = flaw
            fault = f"overlap: {count} main replicas hold" if count else "leave a hole: no main replica holds"
            raise CheckpointError(
                f"The shards of '{key}' {fault} element {list(element)} of {list(shape)}. "
                "Check their offsets, and that exactly one copy of each has replica_id 0."
            )
    return {
        key: storage.StoredTensor(shape, dtype, list(dict.fromkeys(chunks)))
        for key, (shape, dtype, chunks) in wholes.items()
        if dtype is not None
    }
