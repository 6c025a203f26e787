"""Sends Python values between ranks without using device memory.

torch's object collectives put their pickles on the device, and on HCCL a gather puts all ranks' pickles on every rank.
So if the default group cannot send host tensors, the values go through the job's store.
"""

import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_npu.core.runtime import collectives, job

T = TypeVar("T")

_PIECE_BYTES = 2**22  # a TCPStore refuses a value above 8 MB


def exchange(outgoing: Mapping[int, Any], sources: Sequence[int], what: str) -> list[Any]:
    """Send a value to some ranks, or else receive one from each of `sources`. All ranks of the job must call it."""
    with collectives.naming_lost_peers(what):
        if collectives.carrying_device().type == "cpu":
            return _over_the_network(outgoing, sources)
        return _through_the_store(outgoing, sources, what)


def _over_the_network(outgoing: Mapping[int, Any], sources: Sequence[int]) -> list[Any]:
    for peer, value in outgoing.items():
        dist.send_object_list([value], peer)
    slots = [[None] for _ in sources]
    for peer, slot in zip(sources, slots, strict=True):
        dist.recv_object_list(slot, peer)
    return [value for (value,) in slots]


def _through_the_store(outgoing: Mapping[int, Any], sources: Sequence[int], what: str) -> list[Any]:
    for peer, value in outgoing.items():
        _post(f"{dist.get_rank()}/{peer}", value)
    collectives.barrier(what)  # a wait in the store would not notice a dead peer
    values = [_take(f"{peer}/{dist.get_rank()}") for peer in sources]
    collectives.barrier(what)  # the keys are free again
    return values


def _in_store(use: Callable[[dist.Store], T]) -> T:
    store = dist.PrefixStore("megatron_npu/messages", dist.distributed_c10d._get_default_store())
    return job.ask_store(lambda: use(store), job.timeout_seconds())


def _post(key: str, value: Any) -> None:
    data = zlib.compress(pickle.dumps(value), 1)
    pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]

    def post(store: dist.Store) -> None:
        for index, piece in enumerate([str(len(pieces)).encode(), *pieces]):
            store.set(f"{key}/{index}", piece)  # type: ignore[arg-type]
        store.check([f"{key}/0"])  # `set` returns before the store has the value

    _in_store(post)


def _take(key: str) -> Any:
    def take(store: dist.Store, index: int) -> bytes:
        piece = store.get(f"{key}/{index}")
        store.delete_key(f"{key}/{index}")
        return piece

    pieces = _in_store(lambda store: [take(store, 1 + index) for index in range(int(take(store, 0)))])
    return pickle.loads(zlib.decompress(b"".join(pieces)))
