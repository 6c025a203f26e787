"""The decoder-only language model."""

from megatron_npu.core.models.gpt.gpt_model import GPTModel

__all__ = ["GPTModel"]
