"""Caches the quantised copies of weights during the forward and backward passes of one step.

Optimizers, gathers and loads write through flat buffers and fused kernels, which do not update a tensor's version
counter. So the cache does not rely on seeing those writes: it is dropped when the step's passes end.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from torch import Tensor

Copy = TypeVar("Copy")

# No context variable, since an accelerator's backward pass runs in another thread.
_scopes: list[weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[int, Any]]]] = []


@contextlib.contextmanager
def reusing_quantized_weights() -> Iterator[None]:
    """Put this around the passes of one step, and update the weights outside it. Our schedules do so themselves."""
    _scopes.append(weakref.WeakKeyDictionary())
    try:
        yield
    finally:
        _scopes.pop()
        for outer in _scopes:  # an update usually follows
            outer.clear()


def is_reusing() -> bool:
    return bool(_scopes)


def kept_copy(weight: Tensor, form: Hashable, make: Callable[[Tensor], Copy]) -> Copy:
    """`make(weight)`, cached for each `form` and view. Freeing a weight also frees its copies."""
    copies = _scopes[-1].setdefault(weight.untyped_storage(), {})
    key = form, weight.storage_offset(), weight.shape, weight.stride()
    version = 0 if weight.is_inference() else weight._version
    if key not in copies or copies[key][0] != version:
        copies[key] = version, make(weight)
    return copies[key][1]
