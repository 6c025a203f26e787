"""Steps on the file system that succeed or fail on every rank alike."""

import contextlib
from collections.abc import Iterator

from megatron_npu.core.agreement import fail_together
from megatron_npu.errors import CheckpointError


@contextlib.contextmanager
def on_all_ranks(doing: str) -> Iterator[None]:
    with fail_together():
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot {doing}: {error}. Check the path, its permissions and the disk") from error
