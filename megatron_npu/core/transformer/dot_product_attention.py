"""The core of attention, between the projections."""

import functools

from torch import Tensor

from megatron_npu.core.context_parallel.ulysses import ulysses_attention
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.runtime.rng import activation_noise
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
        self.context_group, self.kernel = config.group("cp"), config.kernels().attention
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
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """[s, b, heads, d] -> [s, b, heads * value's d]. True in the mask means hidden; packed documents replace it."""
        if attention_bias is not None:
            raise ConfigError("attention_bias is not supported; pass an attention_mask")
        documents, length = None, len(query) * self.context_group.size
        if packed_seq_params is not None:
            packed_seq_params.require_size(length * query.shape[1])
            documents, attention_mask = packed_seq_params.document_lengths, None
            if documents == [length] * query.shape[1] and len(key) == len(query):
                documents = None  # each is a whole sequence, and the plain kernel needs no copy of the heads
        dropout = self.dropout if self.training else 0.0
        attend = functools.partial(
            self.kernel,
            scale=self.softmax_scale,
            causal=(attn_mask_type or self.attn_mask_type) is AttnMaskType.causal,
            mask=attention_mask,
            dropout=dropout,
            documents=documents,
        )
        with activation_noise(is_split=True, when=dropout > 0):
            name = f"attention layer {self.layer_number}"
            return ulysses_attention(attend, query, key, value, self.context_group, name).flatten(2)
