"""The core of attention, between the projections."""

import warnings
from collections.abc import Callable

from torch import Tensor

from megatron_npu.core.context_parallel.attention import shared_attention
from megatron_npu.core.context_parallel.method import Method, asked_method
from megatron_npu.core.context_parallel.ring import Expansion
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.initialization import new_parameter
from megatron_npu.core.parameters.sharding import describe
from megatron_npu.core.runtime.rng import activation_noise
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.layer_options import window_at
from megatron_npu.core.transformer.module import MegatronModule, is_ours
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class DotProductAttention(MegatronModule):
    """With a `window`, a query sees only that many keys, its own included. `sinks` adds a parameter of that name: a
    logit for each head that joins the softmax and has no value. A `cap` c turns each score s into c tanh(s / c).
    Each of the three that is not given comes from the config.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        *,
        window: int | None = None,
        sinks: bool = False,
        cap: float | None = None,
    ) -> None:
        super().__init__(config)
        self.context_group, self.kernel = config.group("cp"), config.kernels().attention
        self.layer_number, self.attn_mask_type = layer_number, attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        ours = config.our_view()
        width = ours.query_pre_attn_scalar or config.kv_channels
        self.softmax_scale = softmax_scale or config.softmax_scale or width**-0.5
        self.context_method = asked_method(config, self.context_group.size, layer_number - 1, cp_comm_type)
        if self.dropout:
            self.context_method = Method(ulysses=self.context_group.size)
        self.key_window = window_at(ours, layer_number - 1) if window is None else window
        self.score_cap = (ours.attn_logit_softcapping or None) if cap is None else cap
        self._applies_sinks = sinks or ours.softmax_type == "learnable"
        if self._applies_sinks:  # otherwise the name is left to subclasses
            heads = (config.num_attention_heads // config.group("tp").size,)
            self.sinks = new_parameter(config, heads, describe(heads, 0))
        # Latent attention sets this. It may then pass its latent [s, b, width] and rotary key as key and value.
        self.latent_expansion: Callable[[], Expansion] | None = None

    def _method(self) -> Method:
        """A ring calls only the kernel's block functions, so it would bypass a method that a user has replaced."""
        calls = (getattr(self.kernel, name, None) for name in ("__call__", "attend", "within", "over_all"))
        if (method := self.context_method).ring == 1 or all(map(is_ours, calls)):
            return method
        warnings.warn(f"{method} cannot call your own attention op, so attention runs as Ulysses", stacklevel=2)
        return Method(ulysses=self.context_group.size)

    def _documents(self, query: Tensor, key: Tensor, packing: PackedSeqParams | None) -> list[int] | None:
        length, rows = len(query) * self.context_group.size, query.shape[1]
        if (fixed := self.config.features.fix_sub_seq_length) > 0:
            if len(key) != len(query):
                raise ConfigError("--fix-sub-seq-length is for timing a training; drop it to use a KV cache")
            return [min(fixed, length - start) for start in range(0, length, fixed)] * rows
        if packing is None:
            return None
        packing.require_size(length * rows)
        return packing.document_lengths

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
        group, documents = self.context_group, self._documents(query, key, packed_seq_params)
        mask = attention_mask if documents is None else None
        if documents == [len(query) * group.size] * query.shape[1] and len(key) == len(query):
            documents = None  # each is a whole sequence, and the plain kernel needs no copy of the heads
        causal = (attn_mask_type or self.attn_mask_type) is AttnMaskType.causal
        dropout = self.dropout if self.training else 0.0
        sinks = self.sinks if self._applies_sinks else None
        pattern = Pattern(self.softmax_scale, causal, self.key_window, documents, mask, sinks, self.score_cap, dropout)
        name = f"attention layer {self.layer_number}"
        expansion = self.latent_expansion() if self.latent_expansion and key.dim() == 3 else None
        with activation_noise(is_split=True, when=dropout > 0):
            sharing = group, self._method(), name
            return shared_attention(self.kernel, query, key, value, pattern, *sharing, expansion=expansion).flatten(2)
