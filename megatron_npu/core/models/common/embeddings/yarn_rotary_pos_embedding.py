"""Megatron's path to YarnRotaryEmbedding."""

from megatron_npu.core.transformer.rotary_embedding import YarnRotaryEmbedding

__all__ = ["YarnRotaryEmbedding"]
