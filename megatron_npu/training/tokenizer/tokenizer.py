"""The tokenizer flags, and the tokenizer that they describe."""

import argparse
from dataclasses import dataclass
from typing import Literal, get_args

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.datasets.megatron_tokenizer import NullTokenizer as NullTokenizer
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import option, options_of, value_problems
from megatron_npu.training.tokenizer.byte_pair import GPT2BPETokenizer, MagistralTokenizer, TikTokenizer
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.tokenizer.sentence_piece import (
    GPTSentencePieceTokenizer,
    Llama2Tokenizer,
    SentencePieceTokenizer,
)

TokenizerType = Literal[
    "NullTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "GPT2BPETokenizer",
    "MagistralTokenizer",
]


@dataclass
class TokenizerConfig:
    tokenizer_type: TokenizerType | None = option(None, "The kind of tokenizer.")
    tokenizer_model: str | None = option(
        None, "The SentencePiece model, tiktoken vocabulary, Tekken file or Hugging Face folder.", path=True
    )
    tokenizer_name_or_path: str | None = option(None, "The Hugging Face tokenizer folder.", path=True)
    vocab_size: int | None = option(
        None,
        "NullTokenizer: the number of ordinary ids; the next id ends a document. TikTokenizer with a JSON vocabulary: "
        "the size to cut it to. Other tokenizers know their size.",
        least=1,
    )
    vocab_file: str | None = option(None, "The vocab.json of GPT2BPETokenizer.", path=True)
    merge_file: str | None = option(None, "The merges.txt of GPT2BPETokenizer.", path=True)
    tiktoken_pattern: str = option("v2", "How TikTokenizer cuts text into words: v1, v2 or a regular expression.")
    tiktoken_num_special_tokens: int = option(1000, "The ids that a JSON vocabulary keeps for special tokens.", least=1)
    tiktoken_special_tokens: list[str] | None = option(None, "The special tokens of TikTokenizer, in order of id.")
    trust_remote_code: bool = option(False, "Let a Hugging Face tokenizer run the Python code in its folder.")

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))


_NullTokenizer = NullTokenizer  # The name that programs written for Megatron import.


def build_tokenizer(args: TokenizerConfig | argparse.Namespace) -> MegatronTokenizer:
    """The tokenizer of a TokenizerConfig, or of any object with some of its fields."""
    given = {field.name: getattr(args, field.name, None) for field, _ in options_of(TokenizerConfig)}
    config = TokenizerConfig(**{name: value for name, value in given.items() if value is not None})
    kind = config.tokenizer_type
    if kind is None:
        raise ConfigError(f"--tokenizer-type is not set; use one of {', '.join(get_args(TokenizerType))}")
    if kind == "NullTokenizer":
        if config.vocab_size is None:
            raise ConfigError("NullTokenizer needs --vocab-size; give the number of ordinary ids")
        return NullTokenizer(config.vocab_size)
    if kind == "GPT2BPETokenizer":
        if config.vocab_file is None or config.merge_file is None:
            raise ConfigError("GPT2BPETokenizer needs --vocab-file and --merge-file; give vocab.json and merges.txt")
        return GPT2BPETokenizer(config.vocab_file, config.merge_file)

    paths = {"--tokenizer-model": config.tokenizer_model, "--tokenizer-name-or-path": config.tokenizer_name_or_path}
    own_flag = "--tokenizer-name-or-path" if kind == "PretrainedFromHF" else "--tokenizer-model"
    if not (path := paths[own_flag] or config.tokenizer_model or config.tokenizer_name_or_path):
        raise ConfigError(f"{kind} needs {own_flag}; give the path of the tokenizer")
    path = str(path)
    match kind:
        case "SentencePieceTokenizer":
            return SentencePieceTokenizer(path)
        case "GPTSentencePieceTokenizer":
            return GPTSentencePieceTokenizer(path)
        case "Llama2Tokenizer":
            return Llama2Tokenizer(path)
        case "TikTokenizer":
            specials, reserved = config.tiktoken_special_tokens, config.tiktoken_num_special_tokens
            return TikTokenizer(path, config.tiktoken_pattern, config.vocab_size, reserved, specials)
        case "MagistralTokenizer":
            return MagistralTokenizer(path)
        case "HuggingFaceTokenizer" | "PretrainedFromHF":
            return HuggingFaceTokenizer(path, config.trust_remote_code)
