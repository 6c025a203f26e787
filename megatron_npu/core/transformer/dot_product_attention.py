"""The core of attention, between the projections."""

import contextlib
from typing import Any

from torch import Tensor

from megatron_npu.core.ops.attention import attention
from megatron_npu.core.rng import activation_noise
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class DotProductAttention(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
    ) -> None:
        super().__init__(config)
        if config.group("cp").size > 1:
            raise ConfigError("attention does not support context parallelism; use --context-parallel-size 1")
        self.layer_number, self.attn_mask_type = layer_number, attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softmax_scale = softmax_scale or config.softmax_scale or config.kv_channels**-0.5

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """[s, b, heads, d] -> [s, b, heads * d]. True in the mask means hidden."""
        if attention_bias is not None or packed_seq_params is not None:
            raise ConfigError("attention_bias and packed_seq_params are not supported; pass an attention_mask")
        causal = (attn_mask_type or self.attn_mask_type) is AttnMaskType.causal
        dropout = self.dropout if self.training else 0.0
        with activation_noise(is_split=True) if dropout else contextlib.nullcontext():
            context = attention(
                query, key, value, scale=self.softmax_scale, causal=causal, mask=attention_mask, dropout=dropout
            )
        return context.flatten(2)
