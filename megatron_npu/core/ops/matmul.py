"""Dense matrix products, without autograd."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megatron_npu.core import device

Step = TypeVar("Step", bound=Callable[..., Any])


def without_autocast(step: Step) -> Step:
    """Turns autocast off in a Function's pass, so that a matmul gives the same result when it is recomputed."""

    @functools.wraps(step)
    def run(ctx: Any, first: Tensor, *rest: Any) -> Any:
        kind = first.device.type
        if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
            return step(ctx, first, *rest)
        with torch.autocast(kind, enabled=False):
            return step(ctx, first, *rest)

    return cast(Step, run)


def widen_if_slow(tensor: Tensor) -> Tensor:
    """An fp32 copy where the device would emulate a 16-bit matmul."""
    return tensor if device.has_fast_matmul(tensor.dtype, tensor.device.type) else tensor.float()


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """[..., K] x [K, N], in the dtype of the inputs."""
    if device.has_fast_matmul(left.dtype, left.device.type):
        return torch.matmul(left, right, out=out)
    product = left.float() @ right.float()
    return product.to(left.dtype) if out is None else out.copy_(product)


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right. With an fp32 total, the product of 16-bit inputs is never rounded to 16 bits."""
    if total.dtype == left.dtype and device.has_fast_matmul(left.dtype, left.device.type):
        total.addmm_(left, right)
    elif total.dtype != torch.float32:
        total.add_(left.float() @ right.float())
    elif device.has_widening_matmul(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())


class DenseProducts:
    """The three products of a linear layer, for rows [n, in], a weight [out, in] and a gradient [n, out]."""

    name = "torch"

    def plain(self) -> "DenseProducts":
        """These products without quantisation."""
        return self

    def forward(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return matmul(rows, weight.t(), out)

    def input_grad(self, grad_output: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return matmul(grad_output, weight, out)

    def weight_grad(self, rows: Tensor, grad_output: Tensor) -> Tensor:
        return matmul(grad_output.t(), rows)

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor) -> None:
        add_matmul_(total, grad_output.t(), rows)
