"""Failures that a user can fix. Commands print them without a traceback and exit with status 2."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping

USER_ERROR_STATUS = 2
_option_names: dict[str, str] = {}


class UserError(Exception):
    """The message names the cause and the fix."""


class ConfigError(UserError, ValueError, AssertionError):
    """A setting is invalid. Callers of Megatron catch ValueError and callers of MindSpeed AssertionError."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} settings need changing:" + "".join(f"\n  - {text}" for text in self.problems)


class DataError(UserError, ValueError):
    """A corpus, an index or a tokenizer is missing, damaged or does not fit the model."""


class VocabularyError(DataError, RuntimeError):
    """The model was given a token id or a label that it has no row for."""


class CheckpointError(UserError, RuntimeError):
    """A checkpoint cannot be written, or is missing, damaged or does not fit the model."""


class CommunicationError(UserError, RuntimeError):
    """A peer died or timed out. Unlike the others, its message differs from rank to rank."""


class DivergenceError(UserError, ArithmeticError):
    """The loss or the gradients are no longer finite."""


def named(option: str) -> str:
    """What the running command calls an option, for messages in code that several commands share."""
    return _option_names.get(option, option)


@contextlib.contextmanager
def naming_options(names: Mapping[str, str]) -> Iterator[None]:
    """For a command with names of its own. They hold in all threads."""
    _option_names.update(names)
    try:
        yield
    finally:
        _option_names.clear()


def raise_config_problems(problems: Iterable[str]) -> None:
    """Report every problem in one error, so that one edit can fix them all."""
    if found := list(dict.fromkeys(problems)):
        raise ConfigError(*found)


def print_error(message: object) -> None:
    # One write, so that the lines of several ranks do not interleave.
    sys.stderr.write(f"megatron-npu: error: {message}\n")
    sys.stderr.flush()
