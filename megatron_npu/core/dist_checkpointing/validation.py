"""What a load does when the request and the checkpoint have different keys."""

import warnings
from collections.abc import Collection
from enum import Enum
from pathlib import Path

from megatron_npu.errors import CheckpointError


class StrictHandling(Enum):
    """In upstream's words, an *unexpected* key is requested but not stored, and a *missing* one is the reverse.

    `*_UNEXPECTED` looks only at the former. With `RETURN_*`, a load returns (state dict, missing, unexpected).
    """

    ASSUME_OK_UNEXPECTED = "assume_ok_unexpected"
    LOG_UNEXPECTED = "log_unexpected"
    LOG_ALL = "log_all"
    RAISE_UNEXPECTED = "raise_unexpected"
    RAISE_ALL = "raise_all"
    RETURN_UNEXPECTED = "return_unexpected"
    RETURN_ALL = "return_all"
    IGNORE_ALL = "ignore_all"

    @property
    def needs_missing_keys(self) -> bool:
        return self.value.endswith("_all") and self is not StrictHandling.IGNORE_ALL

    @property
    def returns_keys(self) -> bool:
        return self.value.startswith("return_")

    def report(self, path: Path, missing: Collection[str], unexpected: Collection[str]) -> None:
        problems = [f"lacks {_some(unexpected)}"] if unexpected else []
        problems += [f"holds {_some(missing)}, which no rank asked for"] if missing else []
        if not problems:
            return
        message = f"The checkpoint {path} {', and '.join(problems)}."
        if self.value.startswith(("assume_", "raise_")):
            raise CheckpointError(f"{message} Load it with the model settings that it was saved with.")
        if self.value.startswith("log_"):
            warnings.warn(message, stacklevel=2)


def parse_strict_flag(strict: str | StrictHandling) -> StrictHandling:
    try:
        return StrictHandling(strict)
    except ValueError:
        choices = ", ".join(choice.value for choice in StrictHandling)
        raise CheckpointError(f"strict={strict!r} is not known; use one of {choices}") from None


def _some(keys: Collection[str], limit: int = 5) -> str:
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return ", ".join(f"'{key}'" for key in sorted(keys)[:limit]) + more
