"""The interface of a tokenizer, and the tokenizer for text that already consists of token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from megatron_npu.errors import DataError


class MegatronTokenizer(ABC):
    def __init__(self, *tokenizer_paths: str, **tokenizer_options: Any) -> None:
        self.unique_identifiers: dict[str, Any] = {
            "class": type(self).__name__,
            "tokenizer_path": list(tokenizer_paths),
            **{name: str(value) for name, value in tokenizer_options.items()},
        }

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, ids: Sequence[int]) -> str:
        raise NotImplementedError(f"{type(self).__name__} cannot turn ids into text")

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """One more than the largest id."""

    @property
    def eod(self) -> int:
        """The id that ends a document."""
        raise NotImplementedError(f"{type(self).__name__} has no end-of-document token")


class NullTokenizer(MegatronTokenizer):
    """Text is ids with spaces between them. The id `vocab_size`, one past the ordinary ones, ends a document."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size=vocab_size)
        self._eod = int(vocab_size)

    def tokenize(self, text: str) -> list[int]:
        try:
            return [int(word) for word in text.split()]
        except ValueError as error:
            raise DataError(
                f"NullTokenizer reads ids with spaces between them ({error}); for text, choose another --tokenizer-type"
            ) from None

    def detokenize(self, ids: Sequence[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    @property
    def vocab_size(self) -> int:
        return self._eod + 1

    @property
    def eod(self) -> int:
        return self._eod
