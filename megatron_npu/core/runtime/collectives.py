"""Collectives without autograd. In a group of one rank they cost nothing and need no process group.

On every device they accept only what HCCL supports, so that a run on a CPU finds what would fail on an NPU.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.runtime import phases, watchdog
from megatron_npu.errors import CommunicationError, ConfigError, UserError, named

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_REDUCIBLE = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8)
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN)
_GLOO_FAILURE = re.compile(r"gloo/transport/|Connection (closed|reset) by peer|Application timeout caused pair closure")


@dataclasses.dataclass(frozen=True)
class Group:
    """A process group, its members' global ranks, and this rank's index among them."""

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


ALONE = Group("alone")


def world() -> Group:
    return Group.of(dist.group.WORLD) if dist.group.WORLD is not None else Group("world")


@dataclasses.dataclass
class Pending:
    """A transfer in flight. Until `wait`, keep this object alive and write to neither of its tensors.

    On an accelerator the transfer runs on the backend's stream, and `wait` makes the current stream wait for it. The
    allocator may then reuse both tensors, because any later work is queued behind that wait.
    """

    tensor: Tensor
    work: dist.Work | None = None
    description: str = ""
    source: Tensor | None = None  # must outlive the transfer
    watch: watchdog.Watch | None = None
    group: Group = ALONE
    operation: str = ""  # as in `phases.Transfer`

    def wait(self) -> Tensor:
        if self.work is not None:
            try:
                with (
                    watchdog.blocked_on(self.description),
                    phases.transfer(self.group.name, self.group.ranks[0], self.operation),
                ):
                    self.work.wait()
            except RuntimeError as error:
                raise _lost_peer_error(self.description, error) from error
            if self.watch is not None:
                watchdog.follow_stream(self.watch)
            self.work = self.source = self.watch = None
        return self.tensor


def _lost_peer_error(description: str, error: RuntimeError) -> CommunicationError:
    return CommunicationError(
        f"{watchdog.this_rank()} gave up waiting for {description}. A peer has died, or took "
        f"longer than {named('--distributed-timeout-minutes')}: look for the first error in the other ranks' logs. "
        f"({error})"
    )


@contextlib.contextmanager
def naming_lost_peers(description: str) -> Iterator[None]:
    """Wraps transfers that torch starts itself, and turns a dead peer or a timeout into a CommunicationError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, UserError) or not (isinstance(error, dist.DistError) or _GLOO_FAILURE.search(str(error))):
            raise
        raise _lost_peer_error(description, error) from error


def _check_reduction(what: str, tensor: Tensor, op: Any, any_dtype: bool) -> None:
    multiplies = op == dist.ReduceOp.PRODUCT and tensor.dtype not in (torch.bfloat16, torch.int16)
    if not (multiplies or any(op == known for known in _REDUCTIONS)):
        raise ConfigError(
            f"cannot start {what}: HCCL has no {getattr(op, 'name', op)} of {tensor.dtype}; use SUM, MAX or MIN, "
            "and for a mean divide the sum"
        )
    is_users_choice = any_dtype and tensor.dtype != torch.bool and tensor.device.type != "npu"
    if tensor.dtype not in _REDUCIBLE and not is_users_choice:
        raise ConfigError(f"cannot start {what}: HCCL does not reduce {tensor.dtype}; use float32 or int32")


def _as_sendable(tensor: Tensor, group: Group, description: str) -> Tensor:
    if not tensor.is_contiguous():
        raise ConfigError(f"cannot start {description}: HCCL and NCCL take only contiguous tensors; pass a copy")
    if tensor.is_cpu and device.is_accelerator() and "cpu" not in dist.get_backend_config(group.handle):
        raise ConfigError(f"cannot start {description}: its tensor is on the host; move it to the device")
    # Masks and 8-bit floats travel as bytes.
    is_opaque = tensor.dtype == torch.bool or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.view(torch.uint8) if is_opaque else tensor


def _launch(
    description: str,
    group: Group,
    call: Callable[..., Any],
    result: Tensor,
    *rest: Tensor,
    operation: str = "",
    **options: Any,
) -> Pending:
    tensors = [_as_sendable(tensor, group, description) for tensor in (result, *rest)]
    try:
        # A device's communicator connects at its first use.
        with watchdog.blocked_on(description), phases.transfer(group.name, group.ranks[0], operation, is_start=True):
            work = call(*tensors, group=group.handle, **options)
    except RuntimeError as error:
        raise _lost_peer_error(description, error) from error
    pending = Pending(result, work, description, rest[0] if rest else None, group=group, operation=operation)
    if group.handle is not None and watchdog.needs_watching(result, group.handle):
        timeout = group.timeout_seconds or watchdog.backend_timeout_seconds(group.handle, result.device)
        pending.watch = watchdog.watch(description, work.is_completed, timeout)
    return pending


def _start(what: str, group: Group, call: Callable[..., Any], result: Tensor, *rest: Any, **options: Any) -> Pending:
    description = f"{what} in the {group.name} group of {group.size} ranks from {group.ranks[0]} to {group.ranks[-1]}"
    return _launch(watchdog.in_context(description), group, call, result, *rest, async_op=True, **options)


def send(tensor: Tensor, peer: int, group: Group, description: str) -> Pending:
    """`peer` is a global rank. Sends are matched with receives in order, and nothing checks that their sizes agree."""
    return _launch(description, group, dist.isend, tensor.detach().contiguous(), operation="send", dst=peer)


def receive(tensor: Tensor, peer: int, group: Group, description: str) -> Pending:
    """Fill a contiguous tensor with the peer's next message."""
    return _launch(description, group, dist.irecv, tensor, operation="receive", src=peer)


def all_reduce(
    tensor: Tensor, group: Group, op: Any = dist.ReduceOp.SUM, what: str = "an all-reduce", *, any_dtype: bool = False
) -> Pending:
    """Reduce a contiguous tensor in place.

    `any_dtype` is for tensors whose dtype the user has chosen: a float64 model is refused only on an NPU.
    """
    if group.size == 1:
        return Pending(tensor)
    _check_reduction(what, tensor, op, any_dtype)
    return _start(what, group, dist.all_reduce, tensor, op=op)


def carrying_device() -> torch.device:
    """The device on which a small tensor must be for the default process group to send it."""
    return torch.device("cpu") if "cpu" in dist.get_backend_config() else device.current_device()


def reduce_number(number: int, op: Any = dist.ReduceOp.SUM, what: str = "an all-reduce") -> int:
    """Reduces over all ranks of the job. The host waits for the result, so this is also a barrier."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return number
    own = torch.tensor([number], dtype=torch.int32, device=carrying_device())
    return int(all_reduce(own, world(), op, what).wait())


def barrier(what: str) -> None:
    reduce_number(0, what=what)


def broadcast(tensor: Tensor, group: Group, what: str = "a broadcast", source: int = 0) -> Pending:
    """Overwrite a contiguous tensor with that of the group's first rank, or of its `source`-th."""
    return Pending(tensor) if group.size == 1 else _start(what, group, dist.broadcast, tensor, src=group.ranks[source])


def all_gather(tensor: Tensor, group: Group, what: str = "an all-gather", out: Tensor | None = None) -> Pending:
    """Join the ranks' tensors along the first axis."""
    if group.size == 1:
        return Pending(tensor if out is None else out.copy_(tensor))
    joined = tensor.new_empty(group.size * tensor.shape[0], *tensor.shape[1:]) if out is None else out
    return _start(what, group, _all_gather, joined, tensor.detach().contiguous(), operation="gather")


def reduce_scatter(
    tensor: Tensor, group: Group, what: str = "a reduce-scatter", out: Tensor | None = None, *, any_dtype: bool = False
) -> Pending:
    """Sum over the ranks, and keep this rank's share of the first axis. `any_dtype` is as for `all_reduce`."""
    if group.size == 1:
        return Pending(tensor if out is None else out.copy_(tensor))
    _check_reduction(what, tensor, dist.ReduceOp.SUM, any_dtype)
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
