"""torch_npu's kernel for `torch._fused_adamw_`, which silently ignores `grad_scale`."""

import dataclasses

import torch

from megatron_npu.core.ops.adamw import AdamW, AdamWState, AdamWStep, PlainAdamW
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.npu import on_npu, same_float


class AscendAdamW(AdamW):
    name = "torch_npu's fused"

    def update_(self, state: AdamWState, step: AdamWStep) -> None:
        tensors = *state.params, *state.exp_avgs, *state.exp_avg_sqs
        if on_npu(state.params[0]) and not within_limits("AdamW", same_float(*tensors)):
            PlainAdamW().update_(state, step)
            return
        if step.grad_factor != 1:
            torch._foreach_mul_(state.grads, step.grad_factor)
        super().update_(state, dataclasses.replace(step, grad_factor=1.0))
