"""What a run writes beside its log and its checkpoints is not worth the run."""

import contextlib
from collections.abc import Iterator


class SideOutput:
    """`name` is the flag and its folder."""

    def __init__(self, name: str) -> None:
        self.name, self.is_failing = name, False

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
