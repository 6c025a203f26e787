"""The router's losses. Each rank computes its tokens' part; the parts of a micro-batch add up to the whole."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import collectives
from megatron_npu.core.collectives import Group
from megatron_npu.core.ops.norm import at_least_fp32


def balance_loss_part(scores: Tensor, routing_map: Tensor, topk: int, sharers: Group) -> Tensor:
    """The mean over sequences of E * sum_e(share of choices * mean score), for inputs [s / sharers, sequences, E]."""
    length, sequences, experts = scores.shape
    counts = collectives.all_reduce(routing_map.sum(0), sharers, what="the router's token counts").wait()
    whole_length = max(length * sharers.size, 1)
    return (scores.sum(0) * counts).sum() * (experts / (topk * whole_length**2 * max(sequences, 1)))


def z_loss_part(logits: Tensor, sharers: Group) -> Tensor:
    return at_least_fp32(logits).logsumexp(-1).square().sum() / max(len(logits) * sharers.size, 1)


class MoEAuxLossAutoScaler(torch.autograd.Function):
    """Passes `output` on, and in backward differentiates `aux_loss` as if it had been added to the loss."""

    main_loss_backward_scale: Tensor | float = 1.0

    @staticmethod
    def forward(ctx: Any, output: Tensor, aux_loss: Tensor) -> Tensor:
        ctx.save_for_backward(aux_loss)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        (aux_loss,) = ctx.saved_tensors
        scaled = torch.ones_like(aux_loss) * MoEAuxLossAutoScaler.main_loss_backward_scale
        return grad_output, scaled.reshape(aux_loss.shape)

    @staticmethod
    def set_loss_scale(scale: Tensor | float) -> None:
        MoEAuxLossAutoScaler.main_loss_backward_scale = scale


@contextlib.contextmanager
def router_losses_scaled_by(scale: Tensor | float) -> Iterator[None]:
    """A schedule gives the router's losses the factor that it gives the main loss."""
    outer = MoEAuxLossAutoScaler.main_loss_backward_scale
    MoEAuxLossAutoScaler.set_loss_scale(scale)
    try:
        yield
    finally:
        MoEAuxLossAutoScaler.set_loss_scale(outer)
