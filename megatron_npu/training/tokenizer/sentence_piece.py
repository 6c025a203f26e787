"""Megatron's three ways to use a SentencePiece model. They give different ids."""

import itertools
import re
from collections.abc import Sequence

import sentencepiece

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import DataError
from megatron_npu.training.tokenizer.files import parsing


class GPTSentencePieceTokenizer(MegatronTokenizer):
    """The model as it is. Its end-of-sentence token ends a document."""

    def __init__(self, model_file: str) -> None:
        super().__init__(model_file)
        self._path = model_file
        self.tokenizer = sentencepiece.SentencePieceProcessor()
        with parsing(model_file, "a SentencePiece model") as content:
            self.tokenizer.LoadFromSerializedProto(content)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(token) for token in ids])

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.get_piece_size()

    @property
    def eod(self) -> int:
        return self._existing(self.tokenizer.eos_id(), "end")

    def _existing(self, token: int, which: str) -> int:
        if token < 0:
            raise DataError(
                f"{self._path} has no {which}-of-sentence token; use --tokenizer-type SentencePieceTokenizer"
            )
        return token


class Llama2Tokenizer(GPTSentencePieceTokenizer):
    """Also puts the beginning-of-sentence token before each text."""

    def tokenize(self, text: str, bos: bool = True, eos: bool = False) -> list[int]:
        before = [self._existing(self.tokenizer.bos_id(), "beginning")] if bos else []
        return before + super().tokenize(text) + ([self.eod] if eos else [])


class SentencePieceTokenizer(GPTSentencePieceTokenizer):
    """Appends Megatron's special tokens, `<EOD>` among them, where the model lacks them, and finds them in text."""

    def __init__(self, model_file: str) -> None:
        super().__init__(model_file)
        model = self.tokenizer
        names = ["<CLS>", "<SEP>", "<EOD>", "<MASK>"]
        for token, name in ((model.pad_id(), "<PAD>"), (model.bos_id(), "<BOS>"), (model.eos_id(), "<EOS>")):
            names.append(model.id_to_piece(token) if token >= 0 else name)
        new_ids = itertools.count(model.get_piece_size())
        self._special_ids = {
            name: model.piece_to_id(name) if model.id_to_piece(model.piece_to_id(name)) == name else next(new_ids)
            for name in names
        }
        self._vocab_size = next(new_ids)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, names))})")

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._special_pattern.split(text):
            ids += [self._special_ids[part]] if part in self._special_ids else self.tokenizer.encode(part)
        return ids

    def detokenize(self, ids: Sequence[int]) -> str:
        names = {token: name for name, token in self._special_ids.items()}
        runs = itertools.groupby(map(int, ids), names.__contains__)
        return " ".join(
            " ".join(names[token] for token in run) if special else self.tokenizer.decode(list(run))
            for special, run in runs
        )

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def eod(self) -> int:
        return self._special_ids["<EOD>"]
