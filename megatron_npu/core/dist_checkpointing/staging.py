"""Host copies for asynchronous saves. Allocating costs more than copying, so saves reuse their buffers."""

import threading
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)

_idle: dict[Hashable, torch.Tensor] = {}
_lock = threading.Lock()


def copy_to_host(tensors: Mapping[Name, torch.Tensor]) -> dict[Name, torch.Tensor]:
    """The caller owns the copies until it passes them to `give_back`."""
    with _lock:
        spare = {name: _idle[name] for name in tensors if name in _idle}
        _idle.clear()
    copies = {}
    for name, tensor in tensors.items():
        buffer = spare.pop(name, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty_like(tensor, device="cpu")
        copies[name] = buffer.copy_(tensor)
    return copies


def give_back(copies: Mapping[Name, torch.Tensor]) -> None:
    with _lock:
        _idle.clear()
        _idle.update(copies.items())


def release_staging_buffers() -> None:
    """Free the host memory that the last asynchronous save has left for the next."""
    give_back({})
