"""A chat before and after a template has turned it into tokens."""

import dataclasses
from typing import Any

import numpy as np

from megatron_npu.errors import DataError

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class BrokenRecord(DataError):
    """One record breaks the rules of its format. The other records in its file may still be valid."""


@dataclasses.dataclass(frozen=True)
class Chat:
    """Messages in OpenAI's form. An answer whose `weight` is 0 takes no loss."""

    messages: list[Message]
    tools: Any = None
    is_prompt: bool = False  # a bare prompt and its response, which need no template
    is_side: bool = False  # one side of a pair

    def takes_loss(self, index: int) -> bool:
        is_chosen = not self.is_side or index == len(self.messages) - 1
        return is_chosen and self.messages[index].get("weight") != 0

    @property
    def is_plain(self) -> bool:
        """Whether it has nothing but a system text, questions and answers."""
        extras = ("tool_calls", *REASONING_KEYS)
        return not self.tools and not any(
            each["role"] == "tool" or any(map(each.get, extras)) for each in self.messages
        )


@dataclasses.dataclass(frozen=True)
class Example:
    ids: np.ndarray
    is_target: np.ndarray  # never the first token, which nothing predicts

    def keeping(self, places: np.ndarray) -> "Example":
        """The example with only the tokens at these indices."""
        is_target = self.is_target[places]
        is_target[:1] = False
        return Example(self.ids[places], is_target)

    def ended_with(self, token: int, takes_loss: bool = True) -> "Example":
        is_target = np.append(self.is_target, takes_loss and len(self.ids) > 0)
        return Example(np.append(self.ids, np.int32(token)), is_target)


def end_token_of(tokenizer: Any) -> int:
    if tokenizer.eos_token_id is None:
        raise DataError("the tokenizer has no end token; set eos_token in its tokenizer_config.json")
    return tokenizer.eos_token_id


def tokenize_spans(tokenizer: Any, text: str, spans: list[tuple[int, int]], adds_special_tokens: bool) -> Example:
    """The text is tokenized whole, as it is at inference. A token that reaches into a span takes loss."""
    ids, offsets = tokens_and_offsets(tokenizer, text, adds_special_tokens)
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    is_target = np.zeros(len(ends), bool)
    for first, last in spans:
        is_target |= (ends > first) & (starts < last)
    is_target[:1] = False
    return Example(np.array(ids, np.int32), is_target)


def tokens_and_offsets(
    tokenizer: Any, text: str, adds_special_tokens: bool = False
) -> tuple[list[int], list[tuple[int, int]]]:
    encoded = tokenizer(text, add_special_tokens=adds_special_tokens, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise DataError("the tokenizer gives no character offsets for its tokens; use one that has a tokenizer.json")
    return encoded["input_ids"], encoded["offset_mapping"]
