"""Keeps the quantised copies of weights while the weights cannot change, and no longer.

Optimizers, gathers and loads write through flat buffers and fused kernels, which no tensor's version shows. So nobody
has to report a change: the copies go when a step's passes end.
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
    """`make(weight)`, once for each `form` and view. A weight that is freed takes its copies with it."""
    copies = _scopes[-1].setdefault(weight.untyped_storage(), {})
    key = form, weight.storage_offset(), weight.shape, weight.stride()
    version = 0 if weight.is_inference() else weight._version
    if key not in copies or copies[key][0] != version:
        copies[key] = version, make(weight)
    return copies[key][1]
