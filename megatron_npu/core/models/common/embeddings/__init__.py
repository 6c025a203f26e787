"""Token and position embeddings."""

from megatron_npu.core.transformer.rotary_embedding import RotaryEmbedding, YarnRotaryEmbedding

__all__ = ["RotaryEmbedding", "YarnRotaryEmbedding"]
