"""Megatron's path to RotaryEmbedding. The code is in `transformer`, since latent attention needs it too."""

from megatron_npu.core.transformer.rotary_embedding import Llama3Scaling, RotaryEmbedding

__all__ = ["Llama3Scaling", "RotaryEmbedding"]
