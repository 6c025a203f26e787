"""What datasets and preprocessing need of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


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
