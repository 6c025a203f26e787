"""The few collectives that checkpoints need. Each also works without torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_npu.core.agreement import fail_together
from megatron_npu.errors import CheckpointError, UserError

T = TypeVar("T")


def rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_alone(group: dist.ProcessGroup | None = None) -> bool:
    return not dist.is_initialized() or dist.get_world_size(group) == 1


def device_types(group: dist.ProcessGroup | None = None) -> list[str]:
    """Where a tensor must live for this group to carry it."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def gather_on_first(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if is_alone():
        return [value]
    values: list[Any] | None = [None] * dist.get_world_size() if rank() == 0 else None
    dist.gather_object(value, values, dst=0)
    return values or []


def gather_on_all(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    if is_alone(group):
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def holds_on_all(condition: bool) -> bool:
    if is_alone():
        return condition
    carried = device_types()
    dissent = torch.tensor([not condition], dtype=torch.int32, device="cpu" if "cpu" in carried else carried[0])
    dist.all_reduce(dissent)
    return not dissent.item()


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn any failure into a CheckpointError that says what was being done."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot {action}: {error}. Check the path, its permissions and the disk.") from error
    except Exception as error:
        raise CheckpointError(f"Cannot {action}: {type(error).__name__}: {error}") from error


@contextmanager
def together(action: str) -> Iterator[None]:
    """A step that fails on every rank if it fails on one. It must hold no collective, as a rank may leave it early."""
    with fail_together(), reporting(action):
        yield
