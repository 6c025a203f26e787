"""Tokenizers, all read from local files."""

from megatron_npu.training.tokenizer.tokenizer import TokenizerConfig, build_tokenizer

__all__ = ["TokenizerConfig", "build_tokenizer"]
