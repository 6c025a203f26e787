"""Megatron's place for RotaryEmbedding. Latent attention needs it too, so the code is a level below."""

from megatron_npu.core.transformer.rotary_embedding import Llama3Scaling, RotaryEmbedding

__all__ = ["Llama3Scaling", "RotaryEmbedding"]
