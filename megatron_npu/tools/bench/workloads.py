"""The Qwen3-MoE models that the benchmarks run."""

import dataclasses

from megatron_npu.core import device


@dataclasses.dataclass(frozen=True)
class Workload:
    layers: int = 4
    hidden: int = 512
    heads: int = 8
    groups: int = 4
    head_width: int = 64
    experts: int = 32
    expert_width: int = 256
    topk: int = 4
    vocabulary: int = 8192
    length: int = 512
    micro_batch: int = 2
    micro_batches: int = 4

    @property
    def tokens_per_step(self) -> int:
        return self.micro_batches * self.micro_batch * self.length


# Four whole layers of Qwen3-30B-A3B. An expert gets 256 rows, so weights and gradients are most of the traffic.
_WHOLE = Workload(
    hidden=2048, heads=32, head_width=128, experts=128, expert_width=768, topk=8, length=4096, micro_batch=1
)
WORKLOADS = {
    "reference": Workload(),
    "qwen3-30b-a3b": _WHOLE,
    "whole": _WHOLE,
    # What one rank of that model does under EP=8 and PP=4: 2,048 rows an expert, and the real vocabulary.
    "share": dataclasses.replace(_WHOLE, layers=12, experts=16, vocabulary=151936),
    "tiny": Workload(layers=1, hidden=32, head_width=8, experts=4, expert_width=16, topk=2, vocabulary=64, length=16),
}


def workload_named(name: str | None) -> Workload:
    return WORKLOADS[name or ("qwen3-30b-a3b" if device.is_accelerator() else "reference")]
