"""Clipping, AdamW and the cast to 16 bits in one pass over memory: 30 bytes for each parameter."""

import itertools

import triton
import triton.language as tl

from megatron_npu.core.ops.adamw import AdamW, AdamWState, AdamWStep
from megatron_npu.core.ops.triton import blocks, launch, takes

_BLOCK = 2048


@triton.jit
def _adamw(
    masters: tl.tensor,  # not `params`, a name that Triton's launcher takes for itself
    grads: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    copies: tl.tensor,
    count: tl.tensor,
    grad_factor: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    square_correction: tl.tensor,
    step_size: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad = tl.load(grads + at, mask=inside, other=0.0).to(tl.float32) * grad_factor
    mean, square = tl.load(exp_avgs + at, mask=inside, other=0.0), tl.load(exp_avg_sqs + at, mask=inside, other=0.0)
    mean += (grad - mean) * mean_rate
    square += (grad * grad - square) * square_rate
    param = tl.load(masters + at, mask=inside, other=0.0)
    param -= param * decay + step_size * mean / (tl.sqrt(square * square_correction) + eps)
    tl.store(exp_avgs + at, mean, mask=inside)
    tl.store(exp_avg_sqs + at, square, mask=inside)
    tl.store(masters + at, param, mask=inside)
    if copies is not None:
        tl.store(copies + at, param, mask=inside)


class TritonAdamW(AdamW):
    """Takes one launch for each tensor, so it suits large flat buffers."""

    name = "Triton, with clipping and the cast"

    def step_(self, state: AdamWState, step: AdamWStep) -> None:
        masters = *state.params, *state.exp_avgs, *state.exp_avg_sqs
        tensors = *masters, *state.grads, *(copy for copy in state.copies if copy is not None)
        limits = {
            "fp32_weights_and_moments": all(tensor.itemsize == 4 for tensor in masters),
            "contiguous_tensors": all(tensor.is_contiguous() for tensor in tensors),
            "a_step_without_AMSGrad": not state.max_exp_avg_sqs,
        }
        if not takes("AdamW", *tensors, **limits):
            super().step_(state, step)
            return
        beta1, beta2 = step.betas
        numbers = (
            *(-step.grad_factor if step.maximize else step.grad_factor, 1 - beta1, 1 - beta2),
            *(1 / (1 - beta2**step.number), step.lr / (1 - beta1**step.number), step.lr * step.weight_decay, step.eps),
        )
        for own in itertools.zip_longest(state.params, state.grads, state.exp_avgs, state.exp_avg_sqs, state.copies):
            count = own[0].numel()
            launch(_adamw, (blocks(count, _BLOCK),), *own, count, *map(float, numbers), _BLOCK, num_warps=8)
