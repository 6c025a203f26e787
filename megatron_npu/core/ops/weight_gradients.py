"""The queue of deferred weight gradients, which lets a backward pass return its input's gradient sooner.

Only a weight with a registered owner, such as DistributedDataParallel, is deferred. The owner holds the weight's
`main_grad`, and is told when that is complete. Any other wrapper would reduce the gradient too early, as soon as
autograd's hooks fire.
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
        """A deferred part of the weight's gradient has been added into `main_grad`."""


class WeightGradientQueue:
    """Deferred matmuls, each for one weight. None of them communicates, so they may run at any time."""

    def __init__(self) -> None:
        self._pieces: collections.deque[tuple[Callable[[], object], Tensor | None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._pieces)

    def add(self, work: Callable[[], object], weight: Tensor | None = None) -> None:
        """Pass `weight` if the work may run after the autograd node that queues it has returned."""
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
        """Inside this, backward passes queue their weight gradients here. It applies to autograd's threads too."""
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
    """The queue for work that adds into the weight's `main_grad`, or None if the gradient must be computed now."""
    if _collecting is None or weight is None or _owner_of(weight) is None:
        return None
    # A user's hook is there to see or change the gradient.
    return None if weight._backward_hooks or weight._post_accumulate_grad_hooks else _collecting
