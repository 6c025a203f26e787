"""The side stream at its slowest, and counts of the bytes on the device and on the host."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from megatron_npu.core import device


class Copies:
    """Bytes copied each way, the order of events, and where the memory that they touched is still alive."""

    def __init__(self):
        self.stored = self.fetched = self.most_on_host = self.most_on_device = 0
        self.events, self._buffers, self._on_device = [], weakref.WeakSet(), weakref.WeakSet()

    @property
    def on_host(self):
        return sum(storage.nbytes() for storage in self._buffers)

    def host_buffer(self, like):
        with _disable_current_modes():  # so that a meter of the device's memory does not see it
            buffer = torch.empty_like(like, device="cpu")
        self._buffers.add(buffer.untyped_storage())
        self.most_on_host = max(self.most_on_host, self.on_host)
        return buffer

    def copy(self, target, source):
        """Until the copy is awaited, its target holds NaN."""
        is_store = target.untyped_storage() in self._buffers
        self.stored += source.nbytes * is_store
        self.fetched += source.nbytes * (not is_store)
        self.events.append("store" if is_store else "fetch")
        self._on_device.add((source if is_store else target).untyped_storage())
        self.most_on_device = max(self.most_on_device, sum(storage.nbytes() for storage in self._on_device))
        with _disable_current_modes():
            target.view(torch.uint8).fill_(255)
        return _LateCopy(target, source)


class _LateCopy:
    def __init__(self, target, source):
        self.target, self.source = target, source

    def wait(self):
        with _disable_current_modes():
            self.target.copy_(self.source)


@contextlib.contextmanager
def late_copies():
    copies = Copies()
    with mock.patch.multiple(device, host_buffer=copies.host_buffer, SideCopy=copies.copy):
        yield copies
