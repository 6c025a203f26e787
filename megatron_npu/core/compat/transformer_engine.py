"""The layers that specs written for Transformer Engine name. They are ours, and need no Transformer Engine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.norm import Norm, gain_of
from megatron_npu.core.transformer.transformer_config import TransformerConfig

TEColumnParallelLinear = ColumnParallelLinear
TERowParallelLinear = RowParallelLinear
TENorm = Norm


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    """The config's norm, with `layer_norm_weight` and `layer_norm_bias`, and then the linear layer."""

    config: TransformerConfig

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        norm = Norm(config, input_size)
        self.layer_norm_weight, self.layer_norm_bias, self.rms_norm = norm.weight, norm.bias, norm.kernel

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        gain = gain_of(self.layer_norm_weight, self.config.layernorm_zero_centered_gamma)
        bias, eps = self.layer_norm_bias, self.config.layernorm_epsilon
        if bias is None:
            return super().forward(self.rms_norm(x, gain, eps))
        return super().forward(F.layer_norm(x, gain.shape, gain.to(bias.dtype), bias, eps))


class TEDotProductAttention(DotProductAttention):
    """Also takes packed documents without a batch axis, as [tokens, heads, d], and gives [tokens, heads * d]."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        if softmax_scale is None and config.softmax_scale is None and k_channels:
            softmax_scale = (config.our_view().query_pre_attn_scalar or k_channels) ** -0.5
        super().__init__(config, layer_number, attn_mask_type, attention_type, attention_dropout, softmax_scale)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if query.dim() == 4:
            return super().forward(query, key, value, *args, **kwargs)
        query, key, value = (torch.unsqueeze(part, 1) for part in (query, key, value))
        return super().forward(query, key, value, *args, **kwargs).squeeze(1)
