"""All that follows a step's last backward pass, before the optimizer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed.distributed_data_parallel import holds_both_ends
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group


def finalize_model_grads(model: Sequence[Any], num_tokens: Tensor | None = None) -> None:
    """Complete the gradients of chunks wrapped in DistributedDataParallel, and step the routers' bias.

    A MegatronOptimizer that then skips its step restores the bias.
    With `num_tokens`, this rank's count for the step, gradients are divided by the count over all ranks.
    """
    for chunk in model:
        chunk.start_grad_sync()
    for chunk in model:
        chunk.finish_grad_sync()
    _sum_partial_grads(model)
    _sum_tied_embedding_grads(model)
    _update_expert_bias(model)
    if num_tokens is not None:
        total = num_tokens.to(torch.int64).reshape(1).clone()
        for axes in ("pp", "dp"):  # only the last stage has counted, and over all of its context ranks
            collectives.all_reduce(total, parallel_state.get_group(axes), what="the step's token count").wait()
        for chunk in model:
            chunk.scale_gradients(1 / total.clamp(min=1)[0])


def _sum_partial_grads(model: Sequence[Any]) -> None:
    """For weights such as norms and routers under sequence parallelism, where a TP rank sees only some tokens."""
    partial: dict[Group, list[Tensor]] = defaultdict(list)
    for chunk in model:
        for param in (param for param in chunk.parameters() if param.requires_grad):
            sharding = sharding_of(param)
            if sharding.has_partial_grad and sharding.tensor_group.size > 1 and len(grad := chunk.owned_grad(param)):
                partial[sharding.tensor_group].append(grad)
    for group, grads in partial.items():
        what = "the gradients of replicated weights"
        total = collectives.all_reduce(torch.cat(grads), group, what=what, any_dtype=True).wait()
        torch._foreach_copy_(grads, total.split([len(grad) for grad in grads]))


def _sum_tied_embedding_grads(model: Sequence[Any]) -> None:
    ends, is_first = parallel_state.get_group("embedding"), parallel_state.is_pipeline_first_stage(ignore_virtual=True)
    chunk = model[0 if is_first else -1]
    if (weight := chunk.weight_tied_across_stages()) is None or not len(grad := chunk.owned_grad(weight)):
        return
    if holds_both_ends():
        other = model[-1].owned_grad(model[-1].weight_tied_across_stages())
        other.copy_(grad.add_(other))
    else:
        collectives.all_reduce(grad, ends, what="the gradient of the tied embedding", any_dtype=True).wait()


def _update_expert_bias(model: Sequence[Any]) -> None:
    routers = []
    for chunk in model:
        own = [module for module in chunk.modules() if getattr(module, "local_tokens_per_expert", None) is not None]
        chunk.remember_buffers([router.expert_bias for router in own])
        routers += own
    if not routers:
        return
    counts = torch.stack([router.local_tokens_per_expert for router in routers])
    collectives.all_reduce(counts, parallel_state.get_group("tp-dp-cp"), what="the experts' token counts").wait()
    # In whole numbers, since counts in floats would round.
    directions = (counts.sum(1, keepdim=True) - counts * counts.shape[1]).sign()
    for router, direction in zip(routers, directions, strict=True):
        router.expert_bias.add_(direction, alpha=router.config.moe_router_bias_update_rate)
        router.local_tokens_per_expert.zero_()
