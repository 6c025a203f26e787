"""Moves weights, gradients and optimizer state to the host and back.

A tensor stays the same object, and only the memory behind it is freed. So the many views of the flat buffers, and
autograd's hooks, are all valid again afterwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core import device
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.optimizer import ChainedOptimizer, MegatronOptimizer
from megatron_npu.errors import ConfigError
from megatron_npu.library.chunks import Model, chunk_list

_PIECE_BYTES = 2**28  # torch rounds a pinned allocation up to a power of two, which this size does not waste
_METADATA = {"shape", "size", "ndim", "dim", "numel", "nbytes", "itemsize", "element_size", "dtype", "device"}
_METADATA |= {"is_cpu", "is_meta", "requires_grad", "grad", "untyped_storage", "__len__"}


class _Offloaded(Tensor):
    """The class of a tensor while its memory is freed. An op on it would otherwise crash the process."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name not in _METADATA:
            raise ConfigError(f"{name} needs a tensor that is offloaded to the host; call library.restore first")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"an offloaded tensor of shape {list(self.shape)}"


class _OffloadedParameter(_Offloaded, Parameter):
    pass


_WHILE_OFFLOADED: dict[type, type] = {Tensor: _Offloaded, Parameter: _OffloadedParameter}
_RESTORED = {offloaded: usual for usual, offloaded in _WHILE_OFFLOADED.items()}


def _flat_parts(chunk: Any) -> list[Any]:
    return [*chunk.flat_buffers, *chunk.buckets] if isinstance(chunk, DistributedDataParallel) else []


def _weights(chunks: Sequence[Any]) -> Iterator[Tensor]:
    for chunk in chunks:
        yield from (part.weights for part in _flat_parts(chunk))
        yield from (*chunk.parameters(), *chunk.buffers())


def _gradients(chunks: Sequence[Any]) -> Iterator[Tensor]:
    for chunk in chunks:
        yield from (part.grads for part in _flat_parts(chunk))
        found = (grad for param in chunk.parameters() for grad in (getattr(param, "main_grad", None), param.grad))
        yield from (grad for grad in found if grad is not None)


def _state(optimizer: Any) -> Iterator[Tensor]:
    if isinstance(optimizer, MegatronOptimizer):
        yield from optimizer.state_on_device()
    elif isinstance(optimizer, torch.optim.Optimizer):
        yield from (each for state in optimizer.state.values() for each in state.values() if isinstance(each, Tensor))
    elif isinstance(optimizer, ChainedOptimizer):
        yield from _state(optimizer.chained_optimizers)
    elif isinstance(optimizer, list):
        yield from (tensor for each in optimizer for tensor in _state(each))
    elif optimizer is not None:
        raise ConfigError(f"the optimizer is a {type(optimizer).__name__}; give build_optimizer's, or one of torch's")


def _chosen(chunks: Sequence[Any], optimizer: Any, weights: bool, gradients: bool) -> list[Tensor]:
    tensors = [*_weights(chunks if weights else ()), *_gradients(chunks if gradients else ()), *_state(optimizer)]
    return [tensor for tensor in tensors if tensor.device.type == device.device_type()]


def is_offloaded(tensor: Tensor | None) -> bool:
    return isinstance(tensor, _Offloaded)


def require_on_device(action: str, chunks: Sequence[Any], optimizer: Any = None, gradients: bool = False) -> None:
    """Before any collective, so that a later pipeline stage does not wait for one that has failed."""
    needed = {"weights are": _weights(chunks), "optimizer's state is": _state(optimizer)}
    for what, tensors in (needed | ({"gradients are": _gradients(chunks)} if gradients else {})).items():
        if any(map(is_offloaded, tensors)):
            raise ConfigError(f"the {what} offloaded to the host; call library.restore before {action}")


def _one_per_storage(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({tensor.untyped_storage(): tensor for tensor in tensors}.values())


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Flat views of all the memory behind a tensor. Writing through them is no change that autograd would notice."""
    with torch._C.DisableTorchFunctionSubclass():
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        return tensor.data.as_strided((length,), (1,), 0).split(_PIECE_BYTES // tensor.itemsize)


def offload(
    model: Model,
    optimizer: Any = None,
    *,
    weights: bool = True,
    gradients: bool = True,
    discard_gradients: bool = False,
) -> None:
    """Free this rank's device memory of the weights, the gradients and the optimizer's state, until `restore`.

    With `discard_gradients`, the gradients are not copied, and come back as zeros.
    """
    chunks = chunk_list(model)
    for chunk in chunks:
        if isinstance(chunk, DistributedDataParallel):
            chunk.finish_param_sync()
    tensors = _chosen(chunks, optimizer, weights, gradients)
    discarded = {grad.untyped_storage() for grad in _gradients(chunks)} if discard_gradients else set()
    storages, copies = (tensor.untyped_storage() for tensor in tensors), {}
    if device.is_accelerator() and not all(storage.resizable() for storage in storages):
        raise ConfigError("a tensor of the model is in memory that torch does not own; give the model a copy of it")
    # Nothing is freed until all is copied, so that a host without enough memory loses nothing.
    for tensor in _one_per_storage(tensors):
        if not hasattr(storage := tensor.untyped_storage(), "host_copy"):
            pieces = () if storage in discarded else _pieces(tensor)
            copies[storage] = [device.host_buffer(piece).copy_(piece, non_blocking=True) for piece in pieces]
    device.synchronize()
    for storage, copy in copies.items():
        storage.host_copy = storage.nbytes(), copy  # type: ignore[attr-defined]
        if storage.resizable():  # on a CPU, memory that NumPy has seen is not
            storage.resize_(0)
    for tensor in tensors:
        tensor.__class__ = _WHILE_OFFLOADED.get(type(tensor), type(tensor))
    device.release_cached_memory()


def restore(model: Model, optimizer: Any = None, *, weights: bool = True, gradients: bool = True) -> None:
    """Bring back what `offload` has moved, bit for bit. What is on the device already stays as it is."""
    tensors = _chosen(chunk_list(model), optimizer, weights, gradients)
    for tensor in _one_per_storage(tensors):
        storage: Any = tensor.untyped_storage()
        if hasattr(storage, "host_copy"):
            size, copies = storage.host_copy
            if storage.resizable():
                storage.resize_(size)
            for index, piece in enumerate(_pieces(tensor)):
                if copies:
                    piece.copy_(copies[index], non_blocking=True)
                else:
                    piece.zero_()
            del storage.host_copy
    for tensor in tensors:
        tensor.__class__ = _RESTORED.get(type(tensor), type(tensor))
