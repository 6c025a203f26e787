"""How later releases of Megatron ask for the tokenizer of mock data. Real ones are in `training.tokenizer`."""

from collections.abc import Mapping
from typing import Any

from megatron_npu.core.datasets.megatron_tokenizer import NullTokenizer
from megatron_npu.errors import ConfigError


class MegatronTokenizer:
    @staticmethod
    def from_pretrained(
        tokenizer_path: str | None = None, metadata_path: str | Mapping[str, Any] | None = None, **kwargs: Any
    ) -> NullTokenizer:
        library = metadata_path.get("library") if isinstance(metadata_path, Mapping) else None
        if library not in ("null", "null-text") or set(kwargs) != {"vocab_size"}:
            raise ConfigError(
                "MegatronTokenizer.from_pretrained takes only metadata_path={'library': 'null'} and a vocab_size; "
                "for any other tokenizer, call megatron_npu.training.tokenizer.build_tokenizer"
            )
        return NullTokenizer(kwargs["vocab_size"])
