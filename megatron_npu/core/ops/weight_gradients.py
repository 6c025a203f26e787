"""The queue in which weight gradients wait, so that a backward pass can hand on its input's gradient sooner.

Only a weight with an owner, such as DistributedDataParallel, is deferred. The owner keeps its `main_grad`, and is told
when that is complete. Any other wrapper would take autograd's word for it, and reduce too early.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class GradientOwner(Protocol):
    def note_deferred(self, weight: Tensor) -> None:
        """A part of the weight's gradient has entered a queue."""

    def note_added(self, weight: Tensor) -> None:
        """Such a part is now in `main_grad`."""


class WeightGradientQueue:
    """Pieces of work, each one product for one weight. None communicates, so they may run at any time."""

    def __init__(self) -> None:
        self._pieces: collections.deque[tuple[Callable[[], object], Tensor | None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._pieces)

    def add(self, work: Callable[[], object], weight: Tensor | None = None) -> None:
        """Name the weight if the work may outlive the autograd node that adds it."""
        self._pieces.append((work, weight))
        if weight is not None and (owner := _owner_of(weight)) is not None:
            owner.note_deferred(weight)

    def run_next(self) -> bool:
        """Run the oldest piece, and free its tensors. False if there was none."""
        if not self._pieces:
            return False
        work, weight = self._pieces.popleft()
        with torch.no_grad():
            work()
        if weight is not None and (owner := _owner_of(weight)) is not None:
            owner.note_added(weight)
        return True

    def run_all(self) -> None:
        while self.run_next():
            pass

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Backward passes leave their weight gradients here. It holds for all threads, as autograd has its own."""
        global _collecting
        outer, _collecting = _collecting, self
        try:
            yield
        finally:
            _collecting = outer


_collecting: WeightGradientQueue | None = None
_owners = WeakIdKeyDictionary()


def set_gradient_owner(weight: Tensor, owner: GradientOwner) -> None:
    _owners[weight] = weakref.ref(owner)


def _owner_of(weight: Tensor) -> GradientOwner | None:
    reference = _owners.get(weight)
    return None if reference is None else reference()


def queue_for(weight: Tensor | None) -> WeightGradientQueue | None:
    """Where work that adds into the weight's `main_grad` waits. None if the gradient is due at once."""
    if _collecting is None or weight is None or _owner_of(weight) is None:
        return None
    # A user's hook is there to see or change the gradient.
    return None if weight._backward_hooks or weight._post_accumulate_grad_hooks else _collecting
