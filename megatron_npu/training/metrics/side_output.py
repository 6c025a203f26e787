"""Errors in writing metrics, plots and traces. They stop a run at its start, and are only warnings later."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_npu.errors import ConfigError, named


class SideOutput:
    def __init__(self, flag: str, folder: object) -> None:
        self.name, self.is_failing = f"{named(flag)} {folder}", False

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"{self.name} cannot be written ({error}); choose another") from error

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A failure is a warning, given once until an attempt has worked again. The body must hold no collective."""
        try:
            yield
        except Exception as error:  # other libraries do the writing, and raise what they like
            if not self.is_failing:
                cause = f"{type(error).__name__}: {error}"
                print(f"warning: cannot write to {self.name} ({cause}); the run goes on", flush=True)
            self.is_failing = True
        else:
            self.is_failing = False


def move_tail(path: Path, offset: int, archive: Path) -> None:
    """Cut a file short, and append what is cut off to `archive`, so that no record is ever lost."""
    with path.open("rb") as source, archive.open("ab") as target:
        source.seek(offset)
        shutil.copyfileobj(source, target)
    os.truncate(path, offset)
