"""Adds a loss that is computed inside the model to the backward pass of the main loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class _AuxLossScaler(torch.autograd.Function):
    """Returns `output`, and in backward acts as if `aux_loss`, times the subclass's scale, were part of the loss."""

    main_loss_backward_scale: Tensor | float = 1.0

    @staticmethod
    def forward(ctx: Any, output: Tensor, aux_loss: Tensor) -> Tensor:
        ctx.save_for_backward(aux_loss)
        return output

    @classmethod
    def backward(cls, ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        (aux_loss,) = ctx.saved_tensors
        return grad_output, (torch.ones_like(aux_loss) * cls.main_loss_backward_scale).reshape(aux_loss.shape)

    @classmethod
    def set_loss_scale(cls, scale: Tensor | float) -> None:
        cls.main_loss_backward_scale = scale


class MoEAuxLossAutoScaler(_AuxLossScaler):
    """For the router's losses."""


class MTPLossAutoScaler(_AuxLossScaler):
    """For the losses of multi-token prediction."""


@contextlib.contextmanager
def auxiliary_losses_scaled_by(scale: Tensor | float) -> Iterator[None]:
    """A schedule gives these losses the factor that it gives the main loss."""
    outer = {scaler: scaler.main_loss_backward_scale for scaler in (MoEAuxLossAutoScaler, MTPLossAutoScaler)}
    for scaler in outer:
        scaler.set_loss_scale(scale)
    try:
        yield
    finally:
        for scaler, earlier in outer.items():
            scaler.set_loss_scale(earlier)
