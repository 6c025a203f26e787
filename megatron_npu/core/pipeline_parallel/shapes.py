"""The shapes and dtypes of a list of tensors: declared by a user, read from the tensors, or sent as a header."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.errors import ConfigError

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_ABSENT = -1


class Slot(NamedTuple):
    """The shape and dtype of one entry of the list."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}"

    @property
    def has_gradient(self) -> bool:
        """By dtype alone: whether a tensor requires grad may change from one micro-batch to the next."""
        return self.dtype.is_floating_point or self.dtype.is_complex


Slots = tuple[Slot | None, ...]
Tensors = Sequence[Tensor | None]


def as_tensors(value: Any, what: str) -> list[Tensor | None]:
    """A bare tensor is a list of one."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    for index, entry in enumerate(entries):
        if entry is not None and not isinstance(entry, Tensor):
            raise ConfigError(
                f"entry {index} of {what} is a {type(entry).__name__}; stages pass a tensor, or a flat list or tuple "
                "of tensors and None"
            )
    return entries


def slots_of(tensors: Tensors) -> Slots:
    return tuple(None if tensor is None else Slot(tuple(tensor.shape), tensor.dtype) for tensor in tensors)


def gradient_slots(slots: Slots) -> Slots:
    return tuple(slot if slot and slot.has_gradient else None for slot in slots)


def _declared_slot(index: int, entry: Any) -> Slot:
    shape, dtype = (entry.get("shape"), entry.get("dtype")) if isinstance(entry, Mapping) else (None, None)
    if not (isinstance(shape, list | tuple) and isinstance(dtype, torch.dtype)):
        raise ConfigError(
            f"entry {index} of pipeline_tensor_shapes is {entry!r}; write None, or a dict such as "
            "{'shape': (128, 2, 64), 'dtype': torch.float32}"
        )
    return Slot(tuple(shape), dtype)


def declared_slots(entries: Sequence[Any] | None) -> Slots | None:
    if entries is None:
        return None
    return tuple(None if entry is None else _declared_slot(index, entry) for index, entry in enumerate(entries))


def without_unsent(tensors: Tensors, declared: Slots) -> list[Tensor | None]:
    """An entry that is declared as None is not sent, whatever the stage returned there."""
    unsent = {index for index, slot in enumerate(declared) if slot is None}
    return [None if index in unsent else tensor for index, tensor in enumerate(tensors)]


def difference(expected: Slots, actual: Slots, sizes_may_vary: bool = False) -> str | None:
    if len(expected) != len(actual):
        wanted, found = (f"[{', '.join(map(str, slots))}]" for slots in (expected, actual))
        return f"expected {len(expected)} tensors, {wanted}; actual {len(actual)} tensors, {found}"
    for index, (want, have) in enumerate(zip(expected, actual, strict=True)):
        is_alike = want and have and want.dtype == have.dtype and len(want.shape) == len(have.shape)
        if want != have and not (sizes_may_vary and is_alike):
            return f"tensor {index}: expected {want}, actual {have}"
    return None


def encode(slots: Slots) -> list[int]:
    words = []
    for slot in slots:
        words += [_ABSENT] if slot is None else [_DTYPES.index(slot.dtype), len(slot.shape), *slot.shape]
    return words


def decode(words: Sequence[int]) -> Slots:
    slots: list[Slot | None] = []
    rest = iter(words)
    for code in rest:
        slots.append(None if code == _ABSENT else Slot(tuple(next(rest) for _ in range(next(rest))), _DTYPES[code]))
    return tuple(slots)
