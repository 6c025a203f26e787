"""Byte-level BPE through tiktoken. We parse the files, since tiktoken's loaders download and cache by path."""

import base64
import json
from collections.abc import Sequence

import tiktoken

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.tokenizer.files import parsing

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>")
_JSON_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
_JSON_VOCAB_SIZE = 2**17
_PROBE = "It's 42 Words,\n\t  é 词!"


def _make_encoding(path: str, pattern: str, ranks: dict[bytes, int], special_ids: dict[str, int]) -> tiktoken.Encoding:
    # tiktoken panics on these two faults, the first only when it meets the byte.
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise DataError(f"the vocabulary from {path} lacks the byte {missing[0]}; use one that has all 256 bytes")
    if len(set(ranks.values())) != len(ranks) or min(ranks.values()) < 0:
        raise DataError(f"{path} has a repeated or negative rank; use an intact vocabulary file")
    try:
        encoding = tiktoken.Encoding(path, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_ids)
        if encoding.decode(encoding.encode_ordinary(_PROBE)) == _PROBE:
            return encoding
    except ValueError:
        pass
    raise ConfigError(f"--tiktoken-pattern is {pattern!r}; use v1, v2 or a regular expression that matches all text")


def _encode(encoding: tiktoken.Encoding, text: str) -> list[int]:
    try:
        # Special tokens in text are plain text. `encode_ordinary` would panic where this raises.
        return encoding.encode(text, disallowed_special=())
    except ValueError as error:
        raise DataError(f"tiktoken cannot cut the text into words ({error}); shorten its longest run") from None


class TikTokenizer(MegatronTokenizer):
    """A `.tiktoken` file, whose special tokens follow its ranks, or Megatron's JSON list, where they come first."""

    def __init__(
        self,
        path: str,
        pattern: str = "v2",
        vocab_size: int | None = None,
        num_special_tokens: int = 1000,
        special_tokens: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            path,
            pattern=pattern,
            vocab_size=vocab_size,
            num_special_tokens=num_special_tokens,
            special_tokens=special_tokens,
        )
        with parsing(path, "a tiktoken vocabulary: lines of `BASE64 RANK`, or a JSON list") as content:
            text = content.decode("utf-8-sig").strip()
            if is_json := text.startswith("["):
                entries = [[entry["token_bytes"], entry["rank"]] for entry in json.loads(text)]
            else:
                entries = [line.split() for line in text.splitlines() if line.strip()]
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in entries}
        names = list(special_tokens or (_JSON_SPECIAL_TOKENS if is_json else ["<|endoftext|>"]))
        end_token = next((name for name in _END_TOKENS if name in names), None)
        if end_token is None or len(set(names)) != len(names):
            raise ConfigError(
                f"--tiktoken-special-tokens is {names}; name each token once, and one of {', '.join(_END_TOKENS)}"
            )
        if is_json:
            ordinary_count = (vocab_size or _JSON_VOCAB_SIZE) - num_special_tokens
            if len(names) > num_special_tokens or ordinary_count < 256:
                raise ConfigError(
                    f"--tiktoken-num-special-tokens is {num_special_tokens}; it must cover the {len(names)} named "
                    "tokens, and leave 256 ids of --vocab-size for the bytes"
                )
            names += [f"<SPECIAL_{token}>" for token in range(len(names), num_special_tokens)]
            ranks = {token: rank + num_special_tokens for token, rank in ranks.items() if rank < ordinary_count}
        first_special = 0 if is_json else max(ranks.values(), default=0) + 1
        special_ids = {name: token for token, name in enumerate(names, first_special)}
        self._eod = special_ids[end_token]
        self.tokenizer = _make_encoding(path, _PATTERNS.get(pattern, pattern), ranks, special_ids)

    def tokenize(self, text: str) -> list[int]:
        return _encode(self.tokenizer, text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(token) for token in ids])

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.n_vocab

    @property
    def eod(self) -> int:
        return self._eod


class MagistralTokenizer(TikTokenizer):
    """Mistral's `tekken.json`, which has its own pattern, size and special tokens. `<s>` begins each text."""

    def __init__(self, path: str) -> None:
        MegatronTokenizer.__init__(self, path)
        with parsing(path, "Mistral's tekken.json") as content:
            tekken = json.loads(content)
            config = tekken["config"]
            reserved, size = int(config["default_num_special_tokens"]), int(config["default_vocab_size"])
            ranks = {base64.b64decode(each["token_bytes"], validate=True): each["rank"] for each in tekken["vocab"]}
            ranks = {token: rank + reserved for token, rank in ranks.items() if rank + reserved < size}
            # The first files did not list their special tokens.
            listed = {each["rank"]: each["token_str"] for each in tekken.get("special_tokens") or ()}
            names = listed or dict(enumerate(_JSON_SPECIAL_TOKENS))
            if len(ranks) + reserved != size or max(names) >= reserved or reserved > len(content):
                raise ValueError("its tokens do not add up to its default_vocab_size")
            special_ids = {names.get(token, f"<SPECIAL_{token}>"): token for token in range(reserved)}
            self.bos_id, self._eod = special_ids["<s>"], special_ids["</s>"]
            try:
                self.tokenizer = _make_encoding(path, config["pattern"], ranks, special_ids)
            except ConfigError:  # which blames a flag
                raise ValueError("its pattern does not match all text") from None

    def tokenize(self, text: str) -> list[int]:
        return [self.bos_id, *super().tokenize(text)]

    def detokenize(self, ids: Sequence[int]) -> str:
        return super().detokenize([token for token in ids if token != self.bos_id])


def _gpt2_alphabet() -> dict[str, int]:
    """GPT-2's files write a visible byte as itself, and the others as the characters from 256 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(code): byte for code, byte in enumerate(hidden, 256)}


class GPT2BPETokenizer(MegatronTokenizer):
    """GPT-2's `vocab.json` and `merges.txt`."""

    def __init__(self, vocab_file: str, merge_file: str) -> None:
        super().__init__(vocab_file, merge_file)
        alphabet = _gpt2_alphabet()

        def to_bytes(token: str) -> bytes:
            return bytes(map(alphabet.__getitem__, token)) if alphabet.keys() >= set(token) else token.encode()

        with parsing(vocab_file, "a GPT-2 vocab.json with <|endoftext|>") as content:
            vocab = {token: int(number) for token, number in json.loads(content).items()}
            self._eod = vocab["<|endoftext|>"]
        with parsing(merge_file, f"the merges.txt of {vocab_file}") as content:
            lines = content.decode("utf-8-sig").splitlines()
            merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
            # tiktoken merges in order of rank, which need not be the order of the ids.
            tokens = [letter for letter in alphabet if letter in vocab] + [left + right for left, right in merges]
            tokens = list(dict.fromkeys(tokens))
            self._id_of_rank = [vocab[token] for token in tokens]
        ranks = {to_bytes(token): rank for rank, token in enumerate(tokens)}
        self._bytes_of_id = {number: to_bytes(token) for token, number in vocab.items()}
        self._vocab_size = max(self._bytes_of_id) + 1
        self._encoding = _make_encoding(vocab_file, _GPT2_PATTERN, ranks, {"<|endoftext|>": len(ranks)})

    def tokenize(self, text: str) -> list[int]:
        return [self._id_of_rank[rank] for rank in _encode(self._encoding, text)]

    def detokenize(self, ids: Sequence[int]) -> str:
        return b"".join(self._bytes_of_id[int(token)] for token in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def eod(self) -> int:
        return self._eod
