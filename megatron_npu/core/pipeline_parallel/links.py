"""Moves lists of tensors between neighbours in a pipeline, and tells them when this rank cannot go on."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu import errors
from megatron_npu.core import device, parallel_state
from megatron_npu.core.pipeline_parallel.orders import Direction
from megatron_npu.core.pipeline_parallel.shapes import Slots, Tensors, slots_of
from megatron_npu.core.runtime import collectives, job, watchdog
from megatron_npu.core.runtime.collectives import Group, Pending

_HEADER_WORDS = 64  # the first is the count of the others; any that do not fit follow in a second message
_NOTICE_SECONDS = 2  # how long a failing rank waits for its neighbours to read its error
_STORE_SECONDS = 5  # after which the store counts as frozen


@dataclasses.dataclass
class Message:
    """A list of tensors on its way."""

    tensors: list[Tensor | None]
    parts: list[Pending]

    def wait(self) -> list[Tensor | None]:
        for part in self.parts:
            part.wait()
        return self.tensors


@dataclasses.dataclass(frozen=True)
class Link:
    """This rank's end of a one-way connection. `purpose` says, in errors, which action a message is for."""

    group: Group

    @classmethod
    def of(cls, direction: Direction, is_send: bool) -> "Link":
        joins_next_rank = is_send == (direction == "forward")
        index = parallel_state.get_pipeline_model_parallel_rank() - (0 if joins_next_rank else 1)
        return cls(parallel_state.get_pipeline_link(direction, index))

    @property
    def peer(self) -> int:
        return self.group.ranks[1 - self.group.rank]

    def _send(self, tensor: Tensor, what: str, purpose: str) -> Pending:
        return collectives.send(tensor, self.peer, self.group, f"rank {self.peer} to receive {what}, for {purpose}")

    def _receive(self, tensor: Tensor, what: str, purpose: str) -> Pending:
        return collectives.receive(tensor, self.peer, self.group, f"{what} from rank {self.peer}, for {purpose}")

    def send(self, tensors: Tensors, purpose: str, header: Sequence[int] | None = None) -> Message:
        parts = []
        if header is not None:
            words = device.to_device(torch.tensor([len(header), *header] + [0] * (_HEADER_WORDS - 1 - len(header))))
            pieces = words[:_HEADER_WORDS], words[_HEADER_WORDS:]
            parts += [self._send(piece, "the header of the tensors", purpose) for piece in pieces if len(piece)]
        return Message([], parts + [self._send(tensor, what, purpose) for what, tensor in _payloads(tensors)])

    def receive_header(self, purpose: str) -> list[int]:
        """Blocks the host, which needs the shapes to allocate."""

        def read(count: int) -> list[int]:
            words = torch.empty(count, dtype=torch.int64, device=device.current_device())
            return self._receive(words, "the header of the tensors", purpose).wait().tolist()

        count, *words = read(_HEADER_WORDS)
        return words[:count] if count <= len(words) else words + read(count - len(words))

    def receive(self, slots: Slots, purpose: str) -> Message:
        place = device.current_device()
        tensors = [None if slot is None else torch.empty(slot.shape, dtype=slot.dtype, device=place) for slot in slots]
        return Message(tensors, [self._receive(tensor, what, purpose) for what, tensor in _payloads(tensors)])

    def error_key(self, rank: int) -> str:
        """Where, in the job's store, one end says why it has closed the link."""
        assert self.group.handle is not None
        return f"megatron_npu/link/{self.group.handle.group_name}/{rank}"

    def close(self) -> None:
        assert self.group.handle is not None
        parallel_state.closed_links.add(self.group.handle)
        if not device.is_accelerator():
            # gloo has no abort, but it closes the connection when a wait times out. So wait for an unused tag.
            with contextlib.suppress(RuntimeError):
                self.group.handle.recv([torch.empty(1)], 1 - self.group.rank, 1).wait(timedelta(milliseconds=1))


def _payloads(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    for index, (tensor, slot) in enumerate(zip(tensors, slots_of(tensors), strict=True)):
        if tensor is not None and tensor.numel():
            yield f"tensor {index}, {slot},", tensor


def _own_links() -> list[Link]:
    directions: tuple[Direction, ...] = ("forward", "backward")
    return [Link.of(direction, is_send) for direction in directions for is_send in (False, True)]


def _neighbour_error(store: dist.Store, links: list[Link]) -> errors.UserError | None:
    for key in (link.error_key(link.peer) for link in links):
        kind, _, message = store.get(key).decode().partition(":") if store.check([key]) else ("", "", "")
        if kind != errors.CommunicationError.__name__ and hasattr(errors, kind):
            return getattr(errors, kind)(message)
    return None


def _report_and_close(error: Exception, links: list[Link]) -> Exception:
    """Returns the error to raise. If a link failed because a neighbour had a UserError, that is the neighbour's."""
    store = dist.distributed_c10d._get_default_store()

    def publish_error() -> None:
        nonlocal error
        if isinstance(error, errors.CommunicationError):
            error = _neighbour_error(store, links) or error
        for link in links:
            store.set(link.error_key(dist.get_rank()), f"{type(error).__name__}:{error}")

    with contextlib.suppress(RuntimeError):  # the store may have gone, or frozen, with its process
        job.ask_store(publish_error, _STORE_SECONDS)
    for link in links:
        link.close()
    if isinstance(error, errors.UserError) and not isinstance(error, errors.CommunicationError):
        # This process may hold the store, so it stays until the ranks that it exchanges with have read the error.
        pipeline, deadline = parallel_state.get_group("pp"), time.monotonic() + _NOTICE_SECONDS
        beside = pipeline.ranks[max(pipeline.rank - 1, 0) : pipeline.rank + 2]
        replies = [link.error_key(link.peer) for link in links if link.peer in beside]
        with contextlib.suppress(RuntimeError):
            while not job.ask_store(lambda: store.check(replies), _STORE_SECONDS) and time.monotonic() < deadline:
                time.sleep(0.02)
    return error


@contextlib.contextmanager
def closing_links_on_error() -> Iterator[None]:
    """After an error, neighbours are waiting and messages are in flight, which a later step must not receive."""
    links = _own_links()
    if any(link.group.handle in parallel_state.closed_links for link in links):
        raise errors.ConfigError(
            f"an earlier error closed the pipeline's links of {watchdog.this_rank()}; on all ranks, call "
            "parallel_state.destroy_model_parallel and initialize_model_parallel again"
        )
    try:
        yield
    except Exception as error:
        if (cause := _report_and_close(error, links)) is not error:
            raise cause from None
        raise
