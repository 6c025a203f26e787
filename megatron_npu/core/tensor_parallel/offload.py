"""Offloads what a layer saves for backward to pinned host memory, and prefetches it before it is needed.

A whole storage is copied once, however many views of it are saved. Its device memory is freed at the end of the next
layer, so the copy has a layer's time to finish. Its prefetch starts when backward first reads an offloaded tensor of
the following layer.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from megatron_npu.core import device

Restore = Callable[[], Tensor]


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """Raises an error if the tensor was changed in place. Autograd skips this check for tensors that a hook saves."""
    if tensor._version != version:
        raise RuntimeError(
            "a tensor that the backward pass needs was changed in place after a layer had saved it; change a copy"
        )
    return tensor


class _Storage:
    """A storage of which autograd has saved views. Only those views keep this object and its two copies alive."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.stamp = tensor.dtype, tensor._version
        self._original, self._bytes, self._place = weakref.ref(storage), storage.nbytes(), tensor.device
        self._on_device: Tensor | None = tensor.detach().as_strided((self._bytes // tensor.itemsize,), (1,), 0)
        self._counter = tensor.detach()  # shares the tensor's version, without its memory
        self._counter.data = tensor.new_empty(0)
        self._on_host: Tensor | None = None
        self._copy: device.SideCopy | None = None

    def _is_whole(self, storage: UntypedStorage) -> bool:
        """False for a storage that `CheckpointWithoutOutput` has emptied until backward. It is not offloaded."""
        return storage.nbytes() == self._bytes

    def _wait(self) -> None:
        if self._copy is not None:
            self._copy.wait()
            self._copy = None

    def store(self) -> None:
        if self._on_host is None and (flat := self._on_device) is not None and self._is_whole(flat.untyped_storage()):
            self._on_host = device.host_buffer(flat)
            self._copy = device.SideCopy(self._on_host, flat)

    def release(self) -> None:
        if self._on_host is not None and self._on_device is not None:
            self._wait()
            if self._is_whole(self._on_device.untyped_storage()):
                self._on_device = None

    def fetch(self) -> Tensor:
        if self._on_device is None:
            assert self._on_host is not None
            like = functools.partial(torch.empty, dtype=self._on_host.dtype, device=self._place)
            # A storage that is still referenced elsewhere, such as RoPE's tables, is still on the device.
            if (original := self._original()) is not None and self._is_whole(original):
                self._on_device = like(0).set_(original, 0, self._on_host.shape, (1,))
            else:
                self._on_device = like(self._on_host.shape)
                self._copy = device.SideCopy(self._on_device, self._on_host)
        return self._on_device

    def read(self) -> Tensor:
        unchanged(self._counter, self.stamp[1])
        flat = self.fetch()
        self._wait()
        return flat


_saved: "weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[_Storage]]" = weakref.WeakKeyDictionary()


def _storage_of(tensor: Tensor) -> _Storage:
    known = _saved.get(key := tensor.untyped_storage())
    storage = known() if known else None
    if storage is None or storage.stamp != (tensor.dtype, tensor._version):
        storage = _Storage(tensor)
        _saved[key] = weakref.ref(storage)
    return storage


class Offload:
    """The tensors that one layer offloads in one forward pass. `earlier` is the previous layer's, in the same pass."""

    # The layer whose copies to the host began last. It is shared by all passes that are in flight.
    _last_stored: ClassVar["Offload | None"] = None

    def __init__(self, module: torch.nn.Module, least_bytes: int, earlier: "Offload | None") -> None:
        # By storage, since a saved weight may be a detached view of a flat buffer that holds all of them.
        held = itertools.chain(module.parameters(), module.buffers())
        self._weights = {id(tensor.untyped_storage()) for tensor in held}
        self._least_bytes, self._earlier = max(least_bytes, 1), earlier
        self._chosen: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._moved: list[weakref.ref[_Storage]] = []

    def _can_move(self, tensor: Tensor) -> bool:
        # The graph itself holds a leaf that gets a gradient, such as the input of a pipeline stage.
        whole = tensor if tensor._base is None else tensor._base
        if type(whole) is not Tensor or (whole.is_leaf and whole.requires_grad):
            return False
        if tensor.device.type != device.device_type() or tensor.layout != torch.strided or tensor.is_complex():
            return False
        storage = tensor.untyped_storage()
        return storage.nbytes() >= self._least_bytes and id(storage) not in self._weights

    def choose(self, tensor: Tensor) -> None:
        """Offload this tensor if the layer later saves it."""
        self._chosen.add(tensor.untyped_storage())

    def save(self, tensor: Tensor, moves: bool) -> Restore | None:
        """None if the tensor cannot be offloaded. Others are recorded even without `moves`, for later parts."""
        if not self._can_move(tensor):
            return None
        storage = _storage_of(tensor)
        if moves or tensor.untyped_storage() in self._chosen:
            self._moved.append(weakref.ref(storage))
        return functools.partial(self._restore, storage, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _storages(self) -> list[_Storage]:
        return [storage for each in self._moved if (storage := each()) is not None]

    def store(self) -> None:
        """Start the copies of all that has been saved so far."""
        for storage in self._storages():
            storage.store()

    def finish(self) -> None:
        """Ends the layer's forward pass, and frees the device memory of the layer that ended before it."""
        self.store()
        self._release_last_stored()
        Offload._last_stored = self

    @staticmethod
    def _release_last_stored() -> None:
        last, Offload._last_stored = Offload._last_stored, None
        for storage in last._storages() if last else ():
            storage.release()

    def fetch(self) -> None:
        """Start the copies back, in the order in which backward needs them."""
        if Offload._last_stored is self:
            Offload._last_stored = None
        for storage in reversed(self._storages()):
            storage.fetch()

    def _restore(self, storage: _Storage, *view: Any) -> Tensor:
        if self._earlier is not None and any(each() is storage for each in self._moved):
            earlier, self._earlier = self._earlier, None
            self.fetch()
            self._release_last_stored()  # which makes room for the earlier layer
            earlier.fetch()
        return storage.read().as_strided(*view)
