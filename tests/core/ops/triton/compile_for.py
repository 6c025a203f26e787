"""Compiles the kernels for cards that are not there, as the launches of a real model would. Prints one JSON line.

    python -m tests.core.ops.triton.compile_for 80 90

The ops run on `meta` tensors of a real model's sizes, and each launch goes to Triton's own compiler with its arguments.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_npu.core.ops import triton as kernels
from megatron_npu.core.ops.cases import CASES, TORCH_CASES, Maker, outputs_and_grads
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.permute import Routing
from megatron_npu.tools.doctor.ops import LOSS


class Card:
    """What Triton asks its driver before it compiles."""

    def __init__(self, capability):
        self.get_current_device = self.get_current_stream = lambda *_: capability
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


class Shapes(Maker):
    def fixed(self, *shape, scale=1.0, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")


def compile_all(capability, dtype, names):
    facts = {}

    def compile_only(kernel, grid):
        def run(*args, **options):
            compiled = kernel.warmup(*args, grid=grid, **options)
            ptx = compiled.asm["ptx"]
            fact = facts.setdefault(kernel.__name__.lstrip("_"), {"shared": 0, "instructions": []})
            fact["shared"] = max(fact["shared"], compiled.metadata.shared)
            fact["instructions"] += [word for word in ("wgmma", "mma.sync", "cp.async", "atom.") if word in ptx]

        return run

    triton.runtime.driver.set_active(Card(capability))
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(kernels, "why_unusable", lambda: None),
        mock.patch.object(kernels, "is_here", lambda tensor: True),
    ):
        chosen = choose_kernels(dtype)
        for case in (*CASES, *TORCH_CASES, LOSS):
            if re.match(names, case.name):
                inputs = case.make(Shapes(torch.device("meta"), dtype, large=True))
                outputs_and_grads(lambda *inputs, case=case: case.run(chosen, *inputs), inputs)
        experts = torch.empty(4096, 8, dtype=torch.int32, device="meta")
        chosen.permutation.sort(Routing(experts, experts.to(dtype), experts[:128, 0], True, 320, True))
    return facts


if __name__ == "__main__":
    everything = "grouped|RMSNorm|SwiGLU|RoPE|QKV|dispatch|AdamW|output"
    runs = {f"sm_{card}": compile_all(int(card), torch.bfloat16, everything) for card in sys.argv[1:]}
    runs["fp32"] = compile_all(int(sys.argv[1]), torch.float32, "grouped (matmul|weight gradient)$")
    print(json.dumps(runs))
