"""Gives zero gradients to unused experts, for models that hold their experts as a list of modules.

FSDP concatenates the gradients that a rank has and reduces the result. If ranks skipped different experts, it would add
up unrelated gradients.
"""

from typing import Any

import torch
from torch import Tensor, nn


def _before_backward(block: Any, _: Any, output: Any) -> None:
    gathered = [parameter for parameter in block.experts.parameters() if parameter.requires_grad]

    def start_at_zero(_: Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    hidden = output if isinstance(output, Tensor) else output[0]
    if hidden.requires_grad:  # a view loses its hooks when it is changed in place
        (hidden if hidden._base is None else hidden._base).register_hook(start_at_zero)


def give_idle_experts_gradients(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
            module.register_forward_hook(_before_backward)
