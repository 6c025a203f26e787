"""Lets a command take the job that a script gives to `pretrain`, so that it studies the job and nothing is trained."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from megatron_npu.errors import ConfigError

_receivers: list[Callable[[Any], NoReturn]] = []  # not a context variable, which a script's threads would not see


@contextlib.contextmanager
def handing_job_to(receiver: Callable[[Any], NoReturn]) -> Iterator[None]:
    """While this is open, `pretrain` and `posttrain` call `receiver` with their `Job`. The receiver must raise."""
    _receivers.append(receiver)
    try:
        yield
    finally:
        _receivers.clear()


def hand_over(job: Any) -> None:
    """Returns only if no command is waiting for a job."""
    if _receivers:
        receiver = _receivers.pop()  # the receiver may start up runs of its own
        try:
            receiver(job)
        finally:
            _receivers.append(receiver)


def refuse_own_start_up() -> None:
    """A script with a training loop of its own would otherwise train at full size."""
    if _receivers:
        raise ConfigError(
            "the script calls initialize_megatron itself, and `plan` and `verify` take only a job that is given to "
            "pretrain or posttrain; leave the script out to check the standard model with the same flags"
        )
