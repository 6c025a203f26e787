"""The one norm layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.initialization import new_parameter
from megatron_npu.core.ops.norm import plain_rms_norm, rms_norm
from megatron_npu.core.sharding import describe
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.transformer_config import TransformerConfig


class Norm(MegatronModule):
    """LayerNorm or RMSNorm over the last axis, as `config.normalization` says."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(config)
        self.eps, shape, partial = eps, (hidden_size,), config.sequence_parallel
        self.weight = new_parameter(config, shape, describe(shape, has_partial_grad=partial))
        torch.nn.init.ones_(self.weight)
        has_bias = config.normalization == "LayerNorm"
        self.bias = new_parameter(config, shape, describe(shape, has_partial_grad=partial)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        if not self.config.features.fuses_ops:
            return plain_rms_norm(x, self.weight, self.eps)
        return rms_norm(x, self.weight, self.eps, npu_kernel=self.config.features.use_fused_rmsnorm)
