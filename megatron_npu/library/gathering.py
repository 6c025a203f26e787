"""Assembles whole weights on every rank from the ranks' shards, through one buffer of a fixed size."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.boxes import Index, boxes_of, find_miscovered
from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor
from megatron_npu.core.distributed.flat_buffer import round_up
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import CheckpointError

_ALIGNMENT = 16  # bytes, so that a slice of the buffer can be viewed as any dtype
# Each of these groups holds one copy of the model between its ranks, so data-parallel replicas exchange nothing.
_DENSE_GROUP, _EXPERT_GROUP = "tp-pp", "etp-ep-pp"


class Request(NamedTuple):
    key: str
    experts: range | None = None  # the part of the first axis; None for a weight that is no expert's


class _Piece(NamedTuple):
    offset: Index  # in the whole tensor
    shape: Index
    dtype: torch.dtype
    source: tuple[str, int] | None  # a group and the rank in it that sends; None if all of its ranks hold the piece
    data: Tensor | None  # on the ranks that hold it

    @property
    def buffer_bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.dtype.itemsize, _ALIGNMENT) if self.source else 0

    def cut(self, most_bytes: int) -> Iterator["_Piece"]:
        if self.buffer_bytes <= most_bytes:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        step = max(most_bytes // (math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize), 1)
        for start in range(0, self.shape[axis], step):
            offset, shape = list(self.offset), list(self.shape)
            offset[axis], shape[axis] = offset[axis] + start, min(step, shape[axis] - start)
            data = None if self.data is None else self.data.narrow(axis, start, shape[axis])
            yield from self._replace(offset=tuple(offset), shape=tuple(shape), data=data).cut(most_bytes)


def _is_expert(key: str) -> bool:
    return ".experts.experts." in key


class Gatherer:
    """All ranks must build it together, and then make the same requests."""

    def __init__(self, shards: Sequence[ShardedTensor]) -> None:
        self.shapes: dict[str, Index] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._pieces: dict[tuple[str, int | None], list[_Piece]] = collections.defaultdict(list)  # by key and expert
        self._list([shard for shard in shards if not _is_expert(shard.key)], _DENSE_GROUP)
        self._list([shard for shard in shards if _is_expert(shard.key)], _EXPERT_GROUP)

    def _list(self, shards: list[ShardedTensor], axes: str) -> None:
        """Learn which rank of the group holds which piece."""
        own: dict[tuple[str, Index, Index], Tensor] = {}
        for box in (box for shard in shards for box in boxes_of(shard)):
            for index, data in enumerate(box.data.split(1) if axes == _EXPERT_GROUP else [box.data]):
                own[box.shard.key, (box.offset[0] + index, *box.offset[1:]), tuple(data.shape)] = data
        listing = list(own), {shard.key: (tuple(shard.global_shape), shard.dtype) for shard in shards}
        group, holders = parallel_state.get_group(axes), collections.defaultdict(list)
        listings = ranks.gather_on_all(listing, group.handle) if group.size > 1 else [listing]
        for rank, (places, tensors) in enumerate(listings):
            for key, (shape, dtype) in tensors.items():
                self.shapes[key], self.dtypes[key] = shape, dtype
            for place in places:
                holders[place].append(rank)
        for (key, offset, shape), found in holders.items():
            source = None if len(found) == group.size else (axes, found[0])
            piece = _Piece(offset, shape, self.dtypes[key], source, own.get((key, offset, shape)))
            self._pieces[key, offset[0] if axes == _EXPERT_GROUP else None].append(piece)

    def _extent(self, request: Request) -> tuple[Index, Index]:
        first, *others = self.shapes[request.key]
        rows = request.experts or range(first)
        return (rows.start, *[0] * len(others)), (len(rows), *others)

    def size(self, request: Request) -> int:
        """In elements."""
        return math.prod(self._extent(request)[1])

    def _pieces_of(self, request: Request) -> list[_Piece]:
        pieces = [piece for expert in request.experts or [None] for piece in self._pieces[request.key, expert]]
        if find_miscovered(self._extent(request), [(piece.offset, piece.shape) for piece in pieces]):
            raise CheckpointError(
                f"the ranks' shards do not make up {request.key}; keep the process groups that the model was built on"
            )
        return pieces

    def gather(self, requests: Sequence[Request], buffer_bytes: int) -> Iterator[Tensor]:
        """A new tensor for each request. The next one is allocated only when it is asked for."""
        pieces = [piece for request in requests for piece in self._pieces_of(request)]
        buffer_bytes = min(buffer_bytes // _ALIGNMENT * _ALIGNMENT, sum(piece.buffer_bytes for piece in pieces))
        buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device=device.current_device())
        batches = _batches((part for piece in pieces for part in piece.cut(buffer_bytes)), buffer_bytes)
        arrivals = (piece for batch in batches for piece in _exchange(batch, buffer))
        return (self._assemble(request, arrivals) for request in requests)

    def _assemble(self, request: Request, arrivals: Iterator[_Piece]) -> Tensor:
        origin, shape = self._extent(request)
        whole = torch.empty(shape, dtype=self.dtypes[request.key], device=device.current_device())
        missing = whole.numel()
        while missing:
            offset, sizes, *_, data = next(arrivals)
            assert data is not None
            starts = [start - first for start, first in zip(offset, origin, strict=True)]
            whole[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))] = data
            missing -= data.numel()
        return whole


def _batches(pieces: Iterable[_Piece], most_bytes: int) -> Iterator[list[_Piece]]:
    batch, used = list[_Piece](), 0
    for piece in pieces:
        if used + piece.buffer_bytes > most_bytes:
            yield batch
            batch, used = [], 0
        batch.append(piece)
        used += piece.buffer_bytes
    yield batch


def _exchange(batch: list[_Piece], buffer: Tensor) -> list[_Piece]:
    """One broadcast from each rank that has something to send. The pieces come back with their data."""
    arrived, by_source, end = list(batch), collections.defaultdict(list), 0
    for index, piece in enumerate(batch):
        if piece.source is not None:
            by_source[piece.source].append(index)
    for (axes, rank), indices in by_source.items():
        group, start = parallel_state.get_group(axes), end
        for index in indices:
            piece = batch[index]
            room = buffer[end : end + piece.buffer_bytes].view(piece.dtype)[: math.prod(piece.shape)].view(piece.shape)
            if rank == group.rank:
                assert piece.data is not None
                room.copy_(piece.data)
            arrived[index], end = piece._replace(data=room), end + piece.buffer_bytes
        collectives.broadcast(buffer[start:end], group, "a batch of streamed weights", rank).wait()
    return arrived
