"""The tokenizer of data that is ids already."""

from collections.abc import Sequence

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import DataError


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
