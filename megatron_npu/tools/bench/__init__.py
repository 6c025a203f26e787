"""`megatron-npu bench NAME`: speed as ratios within one run. docs/performance.md gives the method."""

import importlib
from collections.abc import Sequence

from megatron_npu.errors import ConfigError

# Each is a module of this package with `main(argv)`.
BENCHMARKS = {
    "step": "a whole training step, beside transformers' Qwen3MoeForCausalLM",
    "experts": "GroupedMLP, beside SequentialMLP and one large matmul",
    "overlap": "how much of the MoE all-to-all the overlap hides",
    "pipeline": "a pipelined step, beside what its bubble predicts",
    "optimizer": "the optimizer's step beside torch's, and an asynchronous save beside a blocking one",
}


def main(argv: Sequence[str]) -> None:
    name, *flags = argv or ["--help"]
    if name in ("-h", "--help"):
        listing = "".join(f"\n  {name:<10}{summary}" for name, summary in BENCHMARKS.items())
        print(f"usage: megatron-npu bench NAME [--help] [FLAGS...]\n{listing}")
    elif name in BENCHMARKS:
        importlib.import_module(f"{__package__}.{name}").main(flags)
    else:
        raise ConfigError(f"unknown benchmark {name!r}; use one of {', '.join(BENCHMARKS)}")
