"""The two ways to send keys and values to all ranks and to return their gradients: a ring, and an all-gather.

`steps` yields the tensors of each ring rank, starting with this rank's own, while the next ones are in flight. In a
backward pass, `send_grads` takes the gradients of each other rank's tensors, and `wait_for_grads` returns the sum of
the gradients that the other ranks have computed for this rank's tensors.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.runtime import collectives, watchdog
from megatron_npu.core.runtime.collectives import Group, Pending

Arrival = Callable[[], list[Tensor]]  # waits for a transfer, and returns its tensors


def _arrival(received: list[Pending], sent: Sequence[Pending] = ()) -> Arrival:
    def wait() -> list[Tensor]:
        for pending in sent:
            pending.wait()
        return [pending.wait()[0] for pending in received]

    return wait


class Ring:
    """Each rank forwards the tensors that it has received.

    With inner rings, the first tensors of each round are also sent to the next inner ring, and have the whole round in
    which to arrive.
    """

    def __init__(self, group: Group, method: Method, name: str) -> None:
        self.group, self.method, self.name = group, method, name
        self.size, self.inner = method.ring, method.inner_ring or method.ring
        self.ring_rank = group.rank // method.ulysses
        self._incoming_grads: Arrival | None = None

    def _shifted(self, start: int, end: int) -> int:
        """The ring rank that holds at step `end` what this rank holds at step `start`. Steps wrap around."""
        outer = self.ring_rank // self.inner + end // self.inner - start // self.inner
        return outer * self.inner % self.size + (self.ring_rank + end - start) % self.inner

    def _start_hop(self, tensors: Sequence[Tensor], start: int, end: int, what: str) -> Arrival:
        group, degree, what = self.group, self.method.ulysses, f"{what} of {self.name}"
        target, source = (self._shifted(*pair) * degree + group.rank % degree for pair in ((start, end), (end, start)))
        # A send and a receive between the same two ranks would share a stream, and run one after the other.
        if not self.method.sends_hops or target == source:
            counts = [[int(rank == peer) for rank in range(group.size)] for peer in (target, source)]
            return _arrival([collectives.all_to_all(x[None], counts[0], counts[1], group, what) for x in tensors])
        what = watchdog.in_context(f"{what} in the {group.name} group")
        send = functools.partial(collectives.send, peer=group.ranks[target], group=group, description=what)
        receive = functools.partial(collectives.receive, peer=group.ranks[source], group=group, description=what)
        # All ranks order the hops alike, as the first message between two ranks blocks until both have started it.
        sends_first = (group.rank // degree % 2, group.rank) < (source // degree % 2, source)
        sent = [send(x) for x in tensors] if sends_first else []
        received = [receive(x.new_empty(1, *x.shape)) for x in tensors]
        return _arrival(received, sent or [send(x) for x in tensors])

    def steps(self, own: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        tensors, arrivals = own, dict[int, Arrival]()
        for step in range(self.size):
            tensors = arrivals.pop(step)() if step else own
            if (step + 1) % self.inner:
                arrivals[step + 1] = self._start_hop(tensors, step, step + 1, "the keys and values")
            if step % self.inner == 0 and (later := step + self.inner) < self.size:
                arrivals[later] = self._start_hop(tensors, step, later, "the keys and values")
            yield self._shifted(step, 0), tensors

    def send_grads(self, step: int, grads: list[Tensor]) -> None:
        """The gradients follow their keys and values one step behind, and each rank adds its part to them."""
        if self._incoming_grads is not None:
            for grad, earlier in zip(grads, self._incoming_grads(), strict=True):
                grad.add_(earlier)
        self._incoming_grads = self._start_hop(grads, step, step + 1, "the gradients of the keys and values")

    def wait_for_grads(self) -> list[Tensor]:
        assert self._incoming_grads is not None
        return self._incoming_grads()


class AllGather:
    """One all-gather, and one reduce-scatter in backward. A rank briefly holds the keys and values of all ranks."""

    def __init__(self, group: Group, method: Method, name: str) -> None:
        self.group, self.name, self.size, self.ring_rank = group, name, group.size, group.rank
        self._grads: list[Tensor] = []
        self._sums: list[Pending] = []

    def _ring_rank_at(self, step: int) -> int:
        return (self.ring_rank - step) % self.size

    def steps(self, own: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        gathers = [collectives.all_gather(x[None], self.group, f"the keys and values of {self.name}") for x in own]
        yield self.ring_rank, own
        for ring_rank in map(self._ring_rank_at, range(1, self.size)):
            yield ring_rank, [pending.wait()[ring_rank] for pending in gathers]

    def send_grads(self, step: int, grads: list[Tensor]) -> None:
        self._grads = self._grads or [grad.new_zeros(self.size, *grad.shape) for grad in grads]
        for whole, grad in zip(self._grads, grads, strict=True):
            whole[self._ring_rank_at(step)] = grad
        if step == self.size - 1:
            what = f"the gradients of the keys and values of {self.name}"
            self._sums = [collectives.reduce_scatter(x, self.group, what, any_dtype=True) for x in self._grads]

    def wait_for_grads(self) -> list[Tensor]:
        return _arrival(self._sums)()
