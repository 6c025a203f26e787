"""Collectives without autograd. In a group of one rank they cost nothing and need no process group."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import watchdog
from megatron_npu.errors import CommunicationError

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclasses.dataclass(frozen=True)
class Group:
    """A process group, its members' global ranks and this rank's place among them."""

    name: str
    ranks: tuple[int, ...] = (0,)
    rank: int = 0
    handle: dist.ProcessGroup | None = None
    timeout_seconds: float | None = dataclasses.field(default=None, compare=False)  # None: ask the backend

    @classmethod
    def of(cls, group: "Group | dist.ProcessGroup") -> "Group":
        if isinstance(group, Group):
            return group
        return cls(group.group_desc, tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self


def world() -> Group:
    return Group.of(dist.group.WORLD) if dist.group.WORLD is not None else Group("world")


@dataclasses.dataclass
class Pending:
    """A tensor that a transfer is still filling."""

    tensor: Tensor
    work: dist.Work | None = None
    description: str = ""
    source: Tensor | None = None  # must outlive the transfer
    watch: watchdog.Watch | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            try:
                with watchdog.blocked_on(self.description):
                    self.work.wait()
            except RuntimeError as error:
                raise _lost(self.description, error) from error
            if self.watch is not None:
                watchdog.follow_stream(self.watch)
            self.work = self.source = self.watch = None
        return self.tensor


def _lost(description: str, error: RuntimeError) -> CommunicationError:
    return CommunicationError(
        f"{watchdog.this_rank()} gave up waiting for {description}. A peer has died, or took "
        f"longer than --distributed-timeout-minutes: look for the first error in the other ranks' logs. ({error})"
    )


def _launch(
    description: str, group: Group, call: Callable[..., Any], result: Tensor, *rest: Any, **options: Any
) -> Pending:
    try:
        with watchdog.blocked_on(description):  # a device's communicator connects at its first use
            work = call(result, *rest, group=group.handle, **options)
    except RuntimeError as error:
        raise _lost(description, error) from error
    pending = Pending(result, work, description, rest[0] if rest else None)
    if group.handle is not None and watchdog.needs_watching(result, group.handle):
        timeout = group.timeout_seconds or watchdog.backend_timeout_seconds(group.handle, result.device)
        pending.watch = watchdog.watch(description, work.is_completed, timeout)
    return pending


def _start(what: str, group: Group, call: Callable[..., Any], result: Tensor, *rest: Any, **options: Any) -> Pending:
    description = f"{what} in the {group.name} group of {group.size} ranks from {group.ranks[0]} to {group.ranks[-1]}"
    return _launch(watchdog.in_context(description), group, call, result, *rest, async_op=True, **options)


def send(tensor: Tensor, peer: int, group: Group, description: str) -> Pending:
    """`peer` is a global rank. Messages meet receives in order, and nothing checks that their sizes agree."""
    return _launch(description, group, dist.isend, tensor.detach().contiguous(), dst=peer)


def receive(tensor: Tensor, peer: int, group: Group, description: str) -> Pending:
    """Fill a contiguous tensor with the peer's next message."""
    return _launch(description, group, dist.irecv, tensor, src=peer)


def all_reduce(tensor: Tensor, group: Group, op: Any = dist.ReduceOp.SUM, what: str = "an all-reduce") -> Pending:
    """Reduce a contiguous tensor in place."""
    return Pending(tensor) if group.size == 1 else _start(what, group, dist.all_reduce, tensor, op=op)


def broadcast(tensor: Tensor, group: Group, what: str = "a broadcast") -> Pending:
    """Overwrite a contiguous tensor with that of the group's first rank."""
    return Pending(tensor) if group.size == 1 else _start(what, group, dist.broadcast, tensor, src=group.ranks[0])


def all_gather(tensor: Tensor, group: Group, what: str = "an all-gather", out: Tensor | None = None) -> Pending:
    """Join the ranks' tensors along the first axis."""
    if group.size == 1:
        return Pending(tensor if out is None else out.copy_(tensor))
    joined = tensor.new_empty(group.size * tensor.shape[0], *tensor.shape[1:]) if out is None else out
    return _start(what, group, _all_gather, joined, tensor.detach().contiguous())


def reduce_scatter(tensor: Tensor, group: Group, what: str = "a reduce-scatter", out: Tensor | None = None) -> Pending:
    """Sum over the ranks, and keep this rank's share of the first axis."""
    if group.size == 1:
        return Pending(tensor if out is None else out.copy_(tensor))
    share = tensor.new_empty(tensor.shape[0] // group.size, *tensor.shape[1:]) if out is None else out
    return _start(what, group, _reduce_scatter, share, tensor.detach().contiguous())


def all_to_all(
    rows: Tensor,
    send_counts: Sequence[int],
    receive_counts: Sequence[int],
    group: Group,
    what: str = "an all-to-all",
    out: Tensor | None = None,
) -> Pending:
    """Send the next `send_counts[r]` rows to each rank r; the result holds `receive_counts[r]` rows from each."""
    if group.size == 1:
        return Pending(rows if out is None else out.copy_(rows))
    if out is None:
        out = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    sizes = {"output_split_sizes": list(receive_counts), "input_split_sizes": list(send_counts)}
    return _start(what, group, dist.all_to_all_single, out, rows.detach().contiguous(), **sizes)
