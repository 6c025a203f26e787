"""The norm layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.norm import split_rms_norm
from megatron_npu.core.ops.numerics import at_least_fp32
from megatron_npu.core.parameters.initialization import new_parameter, replicated_parameter
from megatron_npu.core.parameters.sharding import describe, sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.module import MegatronModule, is_standard
from megatron_npu.core.transformer.transformer_config import TransformerConfig


def gain_of(weight: Tensor, zero_centered: bool) -> Tensor:
    """1 + w is formed in fp32, since 16 bits would round a small w away."""
    return at_least_fp32(weight) + 1 if zero_centered else weight


class Norm(MegatronModule):
    """LayerNorm or RMSNorm over the last axis, as `config.normalization` says.

    If `zero_centered`, which the config decides unless it is given, the gain is 1 + the weight, and that starts at 0.
    """

    def __init__(
        self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, *, zero_centered: bool | None = None
    ) -> None:
        super().__init__(config)
        self.eps, self.kernel = eps, config.kernels().rms_norm
        self.zero_centered = config.layernorm_zero_centered_gamma if zero_centered is None else zero_centered
        self.weight = self._new_weight(hidden_size)
        if not self.zero_centered:
            torch.nn.init.ones_(self.weight)
        self.bias = replicated_parameter(config, (hidden_size,), None) if config.normalization == "LayerNorm" else None

    def _new_weight(self, width: int) -> torch.nn.Parameter:
        return replicated_parameter(self.config, (width,), None)

    def effective_weight(self) -> Tensor:
        return gain_of(self.weight, self.zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.effective_weight().to(self.bias.dtype), self.bias, self.eps)
        return self.kernel(x, self.effective_weight(), self.eps)


class AllHeadsNorm(Norm):
    """One RMSNorm of all heads together, on [s, b, this rank's heads, d]. `hidden_size` counts all heads' channels."""

    def _new_weight(self, width: int) -> torch.nn.Parameter:
        shape = (width // self.config.group("tp").size,)
        return new_parameter(self.config, shape, describe(shape, 0))

    def forward(self, x: Tensor) -> Tensor:
        group = sharding_of(self.weight).tensor_group
        if group.size == 1:
            return self.kernel(x.flatten(2), self.effective_weight(), self.eps).view(x.shape)

        def averaged(rows: Tensor) -> Tensor:
            return collectives.all_reduce(rows, group, what="the norm over all heads").wait().div_(group.size)

        return split_rms_norm(x.flatten(2), self.effective_weight(), self.eps, averaged).view(x.shape)


def is_standard_rms_norm(norm: torch.nn.Module) -> bool:
    """Whether a kernel that includes the norm may take its gain, without calling the module."""
    return is_standard(norm, Norm, "forward") and norm.bias is None and not isinstance(norm, AllHeadsNorm)
