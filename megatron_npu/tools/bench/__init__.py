"""`megatron-npu bench [NAME]`: speed as ratios within one run. docs/performance.md gives the method."""

import importlib
from collections.abc import Sequence

from megatron_npu.errors import ConfigError

# Each is a module of this package with `main(argv)`.
BENCHMARKS = {
    "step": "a whole training step, beside the peers that are installed, and where its time goes",
    "tune": "packed SFT and LoRA on records of uneven length, beside transformers and peft with padded batches",
    "fsdp2": "the FSDP2 engine with EP, beside plain fully_shard on the same transformers model",
    "experts": "GroupedMLP, beside SequentialMLP and one large matmul",
    "overlap": "how much of the MoE all-to-all the overlap hides",
    "ring": "how much of its transfers ring attention hides, and what a sliding window costs",
    "pipeline": "a pipelined step, beside what its bubble predicts",
    "optimizer": "the optimizer's step beside torch's, and an asynchronous save beside a blocking one",
    "scaling": "a step with ten times the sequence length, the experts or the micro-batches",
}


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        if not {"-h", "--help"}.isdisjoint(argv):
            listing = "".join(f"\n  {name:<10}{summary}" for name, summary in BENCHMARKS.items())
            print(f"usage: megatron-npu bench NAME [--help] [FLAGS...]\n{listing}\n\nWithout a name:")
        importlib.import_module(f"{__package__}.everything").main(argv)
    elif argv[0] in BENCHMARKS:
        importlib.import_module(f"{__package__}.{argv[0]}").main(argv[1:])
    else:
        raise ConfigError(f"unknown benchmark {argv[0]!r}; use one of {', '.join(BENCHMARKS)}")
