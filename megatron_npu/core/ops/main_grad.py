"""The contract between a backward pass that adds into `weight.main_grad` and the wrapper that owns that buffer."""

import torch
from torch import Tensor

from megatron_npu.errors import ConfigError


def main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None or main_grad.dtype != torch.float32:
        raise ConfigError(
            "gradient accumulation fusion adds into an fp32 `main_grad`, which this weight lacks; wrap the model in "
            "DistributedDataParallel, or turn off gradient_accumulation_fusion and gemm_gradient_accumulation_fusion"
        )
    return main_grad


def grad_after_fusion(weight: Tensor) -> Tensor | None:
    """What backward returns once the gradient is in `main_grad`. Autograd runs its hooks for None too.

    Megatron's wrapper marks weights with `grad_added_to_main_grad`, and expects a placeholder in `grad`.
    """
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    if getattr(weight, "zero_out_wgrad", False):
        return torch.zeros_like(weight)
    if weight.grad is None:
        weight.grad = weight.new_zeros(()).expand_as(weight)  # autograd would copy a returned one out to full size
    return None
