"""`megatron-npu ARGUMENTS...` on the simulated NPU."""

import contextlib
import sys

from megatron_npu.tools import cli
from tests.ascend.harness import Record, stand_in_kernels

# Outside the guard below, since the processes that a benchmark spawns import this file and need the kernels too.
kernels = contextlib.ExitStack()
kernels.enter_context(stand_in_kernels(Record()))

if __name__ == "__main__":
    sys.exit(cli.main())
