"""The one norm layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.parameters.initialization import replicated_parameter
from megatron_npu.core.transformer.module import MegatronModule, is_standard
from megatron_npu.core.transformer.transformer_config import TransformerConfig


class Norm(MegatronModule):
    """LayerNorm or RMSNorm over the last axis, as `config.normalization` says."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(config)
        self.eps, self.kernel = eps, config.kernels().rms_norm
        self.weight = replicated_parameter(config, (hidden_size,), None)
        torch.nn.init.ones_(self.weight)
        self.bias = replicated_parameter(config, (hidden_size,), None) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return self.kernel(x, self.weight, self.eps)


def is_standard_rms_norm(norm: torch.nn.Module) -> bool:
    """Whether a kernel that includes the norm may read its weight, and leave the module uncalled."""
    return is_standard(norm, Norm, "forward") and norm.bias is None
