"""Counts the kernel launches and host syncs in a block of code. Unlike times, these are the same on every machine."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu.core import device
from megatron_npu.core.ops import triton

_READS = {"tolist", "cpu", "numpy", "__array__"}
_WAITING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"}
_WITHOUT_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"),
    *("record_stream", "is_pinned", "_pin_memory"),
}


@dataclasses.dataclass
class Counts:
    """The names of the ops, in order. One op of torch or Ascend counts as one launch, whatever it runs inside."""

    launches: list[str] = dataclasses.field(default_factory=list)
    syncs: list[str] = dataclasses.field(default_factory=list)


def _on_device(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.device.type == device.device_type()]


class _Reads(TorchFunctionMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READS and (_on_device(args) or getattr(args[0], device.COPIED_FROM_DEVICE, False)):
            self.counts.syncs.append(name)
        if name in ("backward", "grad") and hasattr(torch.overrides, "redispatch_function"):
            with self:  # or the whole backward pass would run inside this call, unseen
                return torch.overrides.redispatch_function(function, types, args, kwargs or {})
        return function(*args, **(kwargs or {}))


class _Ops(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = function.overloadpacket.__name__, _on_device((args, kwargs))
        result = function(*args, **(kwargs or {}))
        if inputs and (name in _WAITING_OPS or (name == "index" and any(x.dtype == torch.bool for x in inputs[1:]))):
            self.counts.syncs.append(name)
        is_free = function.is_view or name in _WITHOUT_KERNEL or function.namespace == "profiler"
        if not is_free and any(x.numel() for x in _on_device(result) or inputs):
            self.counts.launches.append(name)
        return result


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """On a CPU every tensor counts as a device tensor, so reading any tensor counts as a sync."""
    counts = Counts()
    triton.observers.append(observe := lambda name: counts.launches.append(f"triton {name}"))
    try:
        with _Reads(counts), _Ops(counts):
            yield counts
    finally:
        triton.observers.remove(observe)
