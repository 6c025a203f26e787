"""Megatron's name for `megatron-npu preprocess`."""

import sys

from megatron_npu.tools.cli import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
