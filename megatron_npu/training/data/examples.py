"""Turns a record (text, a prompt with its response, or a chat) into token ids, and says which of them take loss."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from megatron_npu.errors import DataError
from megatron_npu.training.data.preprocessing.columns import find_name, is_misencoded

# Each part of a record, and the keys that it is looked for under unless `columns` names another.
COLUMNS = {
    "text": ("text",),
    "messages": ("messages", "conversations"),
    "prompt": ("prompt", "instruction"),
    "query": ("input",),
    "response": ("response", "completion", "output"),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
}
_KINDS = ({"messages"}, {"prompt", "response"}, {"text"})
_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("system", "user", "assistant", "tool")}

Message = dict[str, Any]
Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Example:
    ids: np.ndarray
    is_target: np.ndarray  # never the first token, which nothing predicts


@dataclasses.dataclass(frozen=True)
class Encoder:
    """`template` is Jinja text. With `text_only`, a record must be plain text."""

    tokenizer: Any
    template: str | None
    columns: Mapping[str, str]
    text_only: bool = False

    def examples(self, place: str, record: Any) -> list[Example]:
        try:
            return list(self._examples({self.columns.get("text", "text"): record} if type(record) is str else record))
        except DataError as error:
            raise DataError(f"{place}: {error}") from None

    def _examples(self, record: Any) -> Iterator[Example]:
        if not isinstance(record, dict):
            raise DataError(f'the record is {record!r:.40}; write it as an object, like {{"text": "..."}}')
        parts = self._parts(record)
        if "messages" in parts:
            yield from self._chat(_messages(parts), parts.get("tools"))
        elif "prompt" in parts and "response" in parts:
            turns = _turns(parts)
            if self.template or len(turns) > 2:
                yield from self._chat(turns, parts.get("tools"))
            else:
                yield self._plain(turns[0]["content"], turns[1]["content"])
        elif "text" in parts:
            yield self._plain("", _text(parts["text"], "the text"))
        elif is_misencoded("".join(record)):
            raise DataError("the record's keys are not valid UTF-8; save the file as UTF-8")
        else:
            wanted = "text" if self.text_only else "text, messages, or prompt and response"
            raise DataError(
                f"the record has values for {[key for key in record if record[key] is not None]!r:.200}, and needs "
                f"{wanted}; correct it, or name the columns in data.dataset"
            )

    def _parts(self, record: Mapping[str, Any]) -> dict[str, Any]:
        names = ["text"] if self.text_only or set(self.columns) == {"text"} else COLUMNS
        keys = {part: (self.columns[part],) if part in self.columns else COLUMNS[part] for part in names}
        filled = [name for name, value in record.items() if value is not None]
        exact = {part for part in keys if any(key in filled for key in keys[part])}
        # Where exact names make a whole record, a name in another case cannot make it one of another kind.
        is_whole = any(exact >= kind for kind in _KINDS)
        parts = {}
        for part in keys:
            if part in self.columns and find_name(record, keys[part]) is None:
                raise DataError(f"the record has no key {self.columns[part]!r}; correct it, or data.dataset's columns")
            is_wanted = part in exact or part in self.columns or not (is_whole and any(part in kind for kind in _KINDS))
            if is_wanted and (name := find_name(filled, keys[part])):
                parts[part] = record[name]
        return parts

    def _plain(self, prompt: str, response: str) -> Example:
        example, end = self._encode(prompt + response, [(len(prompt), len(prompt + response))], True), self._end
        ids, is_target = example.ids, example.is_target
        while len(ids) and ids[-1] == end:
            ids, is_target = ids[:-1], is_target[:-1]
        return Example(np.append(ids, np.int32(end)), np.append(is_target, bool(response and len(ids))))

    @property
    def _end(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise DataError("the tokenizer has no end token; set eos_token in its tokenizer_config.json")
        return self.tokenizer.eos_token_id

    def _chat(self, messages: list[Message], tools: Any) -> Iterator[Example]:
        """Some templates rewrite earlier answers. Then each answer is an example, after the history that it sees."""
        if not self.template:
            raise DataError("a chat needs a chat template, and there is none; give data.template a .jinja file")
        text, spans = "", list[Span]()
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            asked, answered = self._render(messages[:index], tools, True), self._render(messages[: index + 1], tools)
            if not answered.startswith(text):
                yield self._encode(text, spans, False)
                spans = []
            text = answered
            spans.append((_shared_length(asked, answered), len(answered)))
        yield self._encode(text, spans, False)

    def _render(self, messages: list[Message], tools: Any, opens_answer: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools or None, chat_template=self.template, add_generation_prompt=opens_answer, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            raise DataError(f"the chat template fails on it ({error}); correct the record or the template") from None

    def _encode(self, text: str, targets: list[Span], adds_special_tokens: bool) -> Example:
        """The text is tokenized whole, as it is at inference. A token that reaches into a span takes loss."""
        encoded = self.tokenizer(
            text, add_special_tokens=adds_special_tokens, return_offsets_mapping=True, verbose=False
        )
        if "offset_mapping" not in encoded:
            raise DataError("the tokenizer cannot place its tokens in the text; use one that has a tokenizer.json")
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        is_target = np.zeros(len(ends), bool)
        for first, last in targets:
            is_target |= (ends > first) & (starts < last)
        is_target[:1] = False
        return Example(np.array(encoded["input_ids"], np.int32), is_target)


def _shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next((at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), len(second))


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{what} is {value!r:.40}, not text; correct or remove the record")
    if is_misencoded(value):
        raise DataError(f"{what} is not valid UTF-8; save the file as UTF-8, or remove the record")
    return value


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content, f"the {role}'s part")}


def _opening(parts: Mapping[str, Any]) -> list[Message]:
    return [_message("system", parts["system"])] if parts.get("system") else []


def _turns(parts: Mapping[str, Any]) -> list[Message]:
    prompt = _text(parts["prompt"], "the prompt")
    if parts.get("query"):
        prompt += "\n" + _text(parts["query"], "the input")
    history = parts.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError(f"the history is {history!r:.40}; write it as a list of [prompt, response] pairs")
    turns = _opening(parts)
    for asked, answered in [*history, (prompt, parts["response"])]:
        turns += [_message("user", asked), _message("assistant", answered)]
    return turns


def _messages(parts: Mapping[str, Any]) -> list[Message]:
    given, messages = parts["messages"], _opening(parts)
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise DataError(f'the chat is {given!r:.40}; write it as a list of {{"role": ..., "content": ...}}')
    for message in given:
        role, content = (message.get(find_name(message, keys)) for keys in (("role", "from"), ("content", "value")))
        if str(role).lower() not in _ROLES:
            raise DataError(f"a message has the role {role!r}; use one of {', '.join(_ROLES)}")
        rest = {key: value for key, value in message.items() if value is not None}
        content = "" if content is None and "tool_calls" in rest else content
        messages.append(rest | _message(_ROLES[role.lower()], content))
    return messages
