"""Saved-tensor hooks that make autograd save a tensor as it is, as a way to recompute it, or as a host copy.

torch applies only the innermost saved-tensor hooks, so all three cases share one pair of hooks. Like those hooks, the
settings last for a `with` block on one thread, and only forward code reads them.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.tensor_parallel.offload import Offload, Restore, unchanged


def autocast_state() -> tuple[str, torch.dtype, bool]:
    """The arguments of `torch.autocast` that would restore the present state."""
    kind = device.device_type()
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


class _Rebuilt:
    """A contiguous tensor that is computed again once, for all the views of it that were saved."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Restore | None], version: int) -> None:
        self._function, self._inputs, self._autocast = function, inputs, autocast_state()
        self.version = version  # once it is changed in place, the function no longer gives it

    @functools.cached_property
    def _tensor(self) -> Tensor:
        with torch.no_grad(), torch.autocast(*self._autocast):
            return self._function(*(restore() if restore else None for restore in self._inputs)).contiguous()

    def view(self, *view: Any) -> Tensor:
        return self._tensor.as_strided(*view)


@dataclasses.dataclass(frozen=True)
class _Saving:
    rebuilt: dict[tuple[int, torch.dtype], _Rebuilt] = dataclasses.field(default_factory=dict)
    offload: Offload | None = None
    offloaded_parts: Collection[str] = ()
    moves: bool = False  # whether one of those parts is running
    is_first_pass: bool = False
    is_second_pass: bool = False

    def save(self, tensor: Tensor) -> Restore:
        if self.rebuilt and (rebuilt := self.rebuilt.get(_memory_of(tensor))) and rebuilt.version == tensor._version:
            return functools.partial(rebuilt.view, tensor.shape, tensor.stride(), tensor.storage_offset())
        restore = self.offload.save(tensor, self.moves) if self.offload else None
        return restore or functools.partial(unchanged, tensor.detach(), tensor._version)


_PLAIN = _Saving()
_saving = contextvars.ContextVar("saving", default=_PLAIN)


def _memory_of(tensor: Tensor) -> tuple[int, torch.dtype]:
    return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor), tensor.dtype


@contextlib.contextmanager
def _saving_as(saving: _Saving, is_hooked: bool = True) -> Iterator[None]:
    # Each saved tensor holds on to its pack hook, which therefore must not hold `saving` beyond the block.
    current, token = [saving], _saving.set(saving)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: current[0].save(tensor), lambda restore: restore())
    try:
        with hooks if is_hooked else contextlib.nullcontext():
            yield
    finally:
        current.clear()
        _saving.reset(token)


def first_pass() -> contextlib.AbstractContextManager[None]:
    """Marks the first pass, without grad, of code that will be recomputed."""
    return _saving_as(dataclasses.replace(_saving.get(), is_first_pass=True), is_hooked=False)


def second_pass() -> contextlib.AbstractContextManager[None]:
    """Marks a recomputation, whose saved tensors are needed at once. It may run inside another pass's forward code."""
    outer = _saving.get()
    return _saving_as(_Saving(is_second_pass=True), is_hooked=bool(outer.offload or outer.rebuilt))


def is_trained() -> bool:
    """Whether a backward pass will go through the running code, though perhaps only after recomputing it."""
    return torch.is_grad_enabled() or _saving.get().is_first_pass


def saves_for_later() -> bool:
    """Whether tensors that are saved now are kept until a later backward pass. In a recomputation they are not."""
    return torch.is_grad_enabled() and not _saving.get().is_second_pass


@contextlib.contextmanager
def offloading(offload: Offload, parts: Collection[str]) -> Iterator[None]:
    """A layer's forward pass, in which `offload` moves what these parts save."""
    with _saving_as(dataclasses.replace(_saving.get(), offload=offload, offloaded_parts=parts, moves=False)):
        yield
    offload.finish()


@contextlib.contextmanager
def saved_by(part: str) -> Iterator[None]:
    """Assigns all tensors that are saved inside the block to `part`."""
    saving = _saving.get()
    if saving.offload is None or saving.moves or part not in saving.offloaded_parts:
        yield
        return
    with _saving_as(dataclasses.replace(saving, moves=True)):
        yield
    saving.offload.store()


def saved_as(part: str, tensor: Tensor) -> Tensor:
    """Assigns one tensor to `part` before it is saved. Use it where one op saves tensors of several parts."""
    if (saving := _saving.get()).offload is not None and part in saving.offloaded_parts:
        saving.offload.choose(tensor)
    return tensor


def fetched_before(output: Tensor) -> Tensor:
    """Marks the layer's output. The layer's offloaded tensors are fetched at the latest when its gradient arrives."""
    if (offload := _saving.get().offload) is not None and output.requires_grad:
        output.register_hook(lambda _: offload.fetch())
    return output


def recomputed_when_needed(
    tensor: Tensor, function: Callable[..., Tensor], *inputs: Tensor | None
) -> contextlib.AbstractContextManager[None]:
    """Inside this, `tensor` and its views are not saved. Backward recomputes them as `function(*inputs)`."""
    is_an_input = any(x is not None and x.untyped_storage() is tensor.untyped_storage() for x in inputs)
    if not torch.is_grad_enabled() or is_an_input or tensor.storage_offset() or not tensor.is_contiguous():
        return contextlib.nullcontext()
    saving = _saving.get()
    rebuilt = _Rebuilt(function, [None if x is None else saving.save(x) for x in inputs], tensor._version)
    return _saving_as(dataclasses.replace(saving, rebuilt={**saving.rebuilt, _memory_of(tensor): rebuilt}))
