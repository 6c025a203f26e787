"""The few collectives that checkpoints need. Each also works without torch.distributed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_npu.core.runtime import collectives, host_messages
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import CheckpointError, UserError

T = TypeVar("T")
R = TypeVar("R")


def rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_alone(group: dist.ProcessGroup | None = None) -> bool:
    return not dist.is_initialized() or dist.get_world_size(group) == 1


def device_types(group: dist.ProcessGroup | None = None) -> list[str]:
    """The device types whose tensors this group can send."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def decide_on_first(
    action: str, value: T, decide: Callable[[list[T]], Sequence[R]], group: dist.ProcessGroup | None = None
) -> R:
    """The first rank of each group gets its members' values, and `decide` gives an answer for each of them.

    All ranks of the job must call it. If `decide` fails, every rank raises. No value is put on a device.
    """
    if is_alone():
        with reporting(action):
            return decide([value])[0]
    first, *others = dist.get_process_group_ranks(group or dist.group.WORLD)
    what = f"the other ranks to {action}"
    if rank() != first:
        host_messages.exchange({first: value}, [], what)
        with together(action):
            pass
        return host_messages.exchange({}, [first], what)[0]
    values = [value, *host_messages.exchange({}, others, what)]
    with together(action):
        own, *answers = decide(values)
    host_messages.exchange(dict(zip(others, answers, strict=True)), [], what)
    return own


def run_on_first(action: str, value: T, use: Callable[[list[T]], None]) -> None:
    """Call `use` on rank 0, with every rank's value. If it fails, every rank raises."""

    def decide(values: list[T]) -> list[None]:
        use(values)
        return [None] * len(values)

    decide_on_first(action, value, decide)


def compute_on_first(action: str, compute: Callable[[], R]) -> R:
    """Call `compute` on rank 0, and return its result on every rank. If it fails, every rank raises."""
    return decide_on_first(action, None, lambda members: [compute()] * len(members))


def gather_on_all(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    if is_alone(group):
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    with collectives.naming_lost_peers("a value from each of the other ranks"):
        dist.all_gather_object(values, value, group)
    return values


def holds_on_all(condition: bool, what: str) -> bool:
    return not collectives.reduce_number(not condition, what=f"the other ranks to say whether {what}")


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
    """If the body fails on one rank, every rank raises. The body must call no collective, as a rank may leave early."""
    with fail_together(action), reporting(action):
        yield
