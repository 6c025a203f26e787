"""Finds the answers in what a Jinja chat template renders, by rendering variants of the chat and comparing them."""

import bisect
import contextlib
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from megatron_npu.errors import DataError, named
from megatron_npu.training.data.chats.chat import (
    REASONING_KEYS,
    Chat,
    Example,
    Message,
    end_token_of,
    tokenize_spans,
    tokens_and_offsets,
)

# Placeholders for a message's text. They are digits, which survive a template's trimming, quoting and change of case.
_ASKED, _ANSWERED, _NEXT = "7391842650193", "8264907315528", "9157230486647"
_QUESTION: Message = {"role": "user", "content": _ASKED}
_ANSWER: Message = {"role": "assistant", "content": _ANSWERED}
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {}}}],
}
_RESULT: Message = {"role": "tool", "content": _NEXT, "name": "f", "tool_call_id": "call00001"}
_SPEAKERS = {"user": "human", "assistant": "gpt"}
_DATE = datetime.datetime(2024, 7, 26)
_DATE_CODES = ("-d", "-m", *"aAbBdeFHIjmMpSTwyYzZ")
# Hides transformers' function of this name, so that a record's tokens do not depend on the day.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)


@dataclasses.dataclass(frozen=True)
class _AnswerFormat:
    """What the template puts around an answer."""

    surplus: str  # the end of the generation prompt that a finished answer lacks, as `<think>` in DeepSeek-R1's
    opening: str  # what a finished answer has instead, before its text
    is_opening_given: bool  # whether that is the assistant's header, and not for the model to write
    ending: str  # after the text, up to the end of the token that ends the answer
    is_ending_next: bool  # whether that token is the next role's tag, and so absent after the last answer
    end_id: int | None  # None if no single token ends an answer


def _shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    # A binary search, because the texts may be long and are compared once for each answer.
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class JinjaTemplate:
    def __init__(self, tokenizer: Any, text: str, name: str = "the chat template") -> None:
        self.tokenizer, self.text, self.name = tokenizer, text, name
        self._source = _FIXED_CLOCK + text if "strftime_now" in text else text
        self._shown_roles: dict[str, bool] = {}
        self._reads_sharegpt = bool(re.search(r"""\.from\b|["']from["']""", text))

    def _render(self, messages: list[Message], tools: Any = None, opens_answer: bool = False) -> str:
        if self._reads_sharegpt:
            messages = [m | {"from": _SPEAKERS.get(m["role"], m["role"]), "value": m["content"]} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools or None, chat_template=self._source, add_generation_prompt=opens_answer, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            raise DataError(f"{self.name} fails on it ({error}); correct the record or the template") from None

    def _refusal(self, reason: str) -> DataError:
        return DataError(
            f"the answers cannot be told from the rest under {self.name}, as it {reason}; "
            f"give {named('--prompt-type')} a template's name or a .jinja file"
        )

    @functools.cached_property
    def _format(self) -> _AnswerFormat:
        try:
            opening: list[Message] = []
            answered = self._render([_QUESTION, _ANSWER])
        except DataError:  # some templates insist on a system text
            opening = [{"role": "system", "content": "0"}]
            answered = self._render([*opening, _QUESTION, _ANSWER])
        asked = self._render([*opening, _QUESTION], opens_answer=True)
        before, _, after = answered.partition(_ANSWERED)
        if answered.count(_ANSWERED) != 1:
            raise self._refusal("does not show an answer exactly once")
        if _ASKED not in before or _ASKED not in asked or _ASKED in after:
            raise self._refusal("does not show the question before its answer")
        prompted, finished = (text.rpartition(_ASKED)[2] for text in (asked, before))
        shared = _shared_length(prompted, finished)
        surplus, lead = prompted[shared:], finished[shared:]
        has_no_header = bool(lead.strip()) and asked == self._render([*opening, _QUESTION])
        followed = ""
        with contextlib.suppress(DataError):  # a template for single turns
            followed = self._render([*opening, _QUESTION, _ANSWER, _QUESTION | {"content": _NEXT}])
        between = followed.partition(_ANSWERED)[2].partition(_NEXT)[0]
        is_next = not after.strip()
        ending, end_id = self._next_tag(between) if is_next else self._ending(after, between)
        return _AnswerFormat(surplus, lead, bool(surplus) or has_no_header, ending, is_next, end_id)

    def _tokens(self, text: str) -> list[tuple[int, int]]:
        """The id and the end of each token that is not blank."""
        ids, offsets = tokens_and_offsets(self.tokenizer, text)
        return [(token, end) for token, (start, end) in zip(ids, offsets, strict=True) if text[start:end].strip()]

    def _is_marker(self, token: int) -> bool:
        return token in self.tokenizer.added_tokens_decoder and token != self.tokenizer.unk_token_id

    def _ending(self, after: str, between: str) -> tuple[str, int | None]:
        """The text up to the token that ends an answer, and that token's id.

        `after` follows the last answer, and `between` an earlier one. An end token that is only in `after` ends the
        whole chat, so it is chosen only if no special token comes before it.
        """
        tokens = self._tokens(after)
        always = [own for own, other in zip(tokens, self._tokens(between), strict=False) if own == other]
        ends = [each for each in always if each[0] == self.tokenizer.eos_token_id]
        ends = ends or [each for each in tokens if self._is_marker(each[0])] or (tokens if len(tokens) == 1 else [])
        return (after[: ends[0][1]], ends[0][0]) if ends else (after.rstrip(), None)

    def _next_tag(self, between: str) -> tuple[str, int | None]:
        tokens = self._tokens(between)
        if tokens and (len(tokens) == 1 or self._is_marker(tokens[0][0])):
            return between[: tokens[0][1]], tokens[0][0]
        return "", None

    def _answer(self, chat: Chat, index: int) -> tuple[str, int, int]:
        """The rendered chat up to and including the answer at `index`, and where that answer starts and ends."""
        form, history, answer = self._format, chat.messages[:index], chat.messages[index]
        asked, answered = self._render(history, chat.tools, True), self._render([*history, answer], chat.tools)
        if "tool_calls" in answer and not self._shows_calls(chat, index, answered):
            raise DataError(
                f"{self.name} leaves out this tool call, so the record would teach an answer without it; "
                f"give {named('--prompt-type')} a .jinja file that shows it, or remove the record"
            )
        marked = self._render([*history, _ANSWER], chat.tools)
        if (mark := marked.rfind(_ANSWERED)) < 0:
            raise self._refusal("leaves out an answer")
        after, own = marked[mark + len(_ANSWERED) :], min(mark, _shared_length(answered, marked))
        if answered.startswith(asked):
            is_headed = form.is_opening_given and not form.surplus
            text, start = answered, max(own, len(asked)) if is_headed else len(asked)
        else:  # the answer goes after the prompt that the model will be given
            joint = min(own, mark - len(form.opening)) if marked[:mark].endswith(form.opening) else own
            prompt = answered[:joint] if asked.startswith(answered[:joint]) else asked.removesuffix(form.surplus)
            if not prompt or prompt.rstrip()[-1:] != answered[:joint].rstrip()[-1:]:
                raise self._refusal("shows a question in another way once it is answered")
            probe = self._render([*history[:-1], history[-1] | {"content": _ASKED}, answer], chat.tools)
            if own < probe.find(_ASKED):  # or else the question would take loss
                raise self._refusal("shows the earlier turns in a way that depends on the answer")
            text, start = prompt + answered[joint:], len(prompt) + (own - joint) * form.is_opening_given
        if form.is_ending_next:
            text = text.removesuffix(after) + self._closing(chat, index, answered)
            return text, start, len(text)
        if (at := after.find(form.ending)) < 0:
            return text, start, len(text.rstrip())
        rest = after[at + len(form.ending) :]
        return text, start, len(text) - len(rest) if text.endswith(rest) else len(text.rstrip())

    def _shows_calls(self, chat: Chat, index: int, answered: str) -> bool:
        bare = {key: value for key, value in chat.messages[index].items() if key != "tool_calls"}
        with contextlib.suppress(DataError):
            return answered != self._render([*chat.messages[:index], bare], chat.tools)
        return True

    @functools.cached_property
    def _call_style(self) -> tuple[bool, str | None]:
        """Whether the template wants a call's arguments as JSON text (as DeepSeek's does), and its empty content."""
        call = _CALL["tool_calls"][0] | {"function": {"name": "f", "arguments": {"a": _NEXT}}}
        for style in ((False, ""), (True, ""), (False, None), (True, None)):
            with contextlib.suppress(DataError):
                text = self._render([_QUESTION, _with_call_style(_CALL | {"tool_calls": [call]}, *style)])
                if _NEXT in text and repr({"a": _NEXT}) not in text:
                    return style
        return False, ""

    def _closing(self, chat: Chat, index: int, answered: str) -> str:
        """The tag of the role that speaks next: a tool's after a call, and else the user's."""
        if chat.messages[index].get("tool_calls"):
            followed = self._render([*chat.messages[: index + 1], _RESULT], chat.tools)
            if followed.startswith(answered := answered.rstrip()) and self._format.end_id is not None:
                return self._next_tag(followed[len(answered) :].partition(_NEXT)[0])[0] or self._format.ending
        return self._format.ending

    @property
    def _needs_eos(self) -> bool:
        """Nothing in the text ends an answer, so the tokenizer's end token must."""
        return self._format.is_ending_next and self._format.end_id is None

    def examples(self, chat: Chat) -> list[Example]:
        """Usually one example. If the template rewrites earlier turns, each answer becomes its own example."""
        if any("tool_calls" in message for message in chat.messages):
            chat = dataclasses.replace(
                chat, messages=[_with_call_style(each, *self._call_style) for each in chat.messages]
            )
        runs: list[tuple[str, list[tuple[int, int]]]] = [("", [])]
        for index in _answers(chat)[-1 if chat.is_side else 0 :]:
            text, start, end = self._answer(chat, index)
            spans = runs.pop()[1] if text.startswith(runs[-1][0]) and not self._needs_eos else []
            runs.append((text, spans + [(start, end)] * chat.takes_loss(index)))
        runs = [run for run in runs if run[1]] or runs[-1:]
        examples = [tokenize_spans(self.tokenizer, text, spans, False) for text, spans in runs]
        if runs[0][1] and self._needs_eos:
            return [example.ended_with(end_token_of(self.tokenizer)) for example in examples]
        return examples

    def legacy_examples(self, chat: Chat) -> Iterator[Example]:
        """The examples of release 0.1.0, for resuming its runs: all text after the generation prompt takes loss."""
        text, spans = "", list[tuple[int, int]]()
        for index in _answers(chat):
            asked = self._render(chat.messages[:index], chat.tools, True)
            answered = self._render(chat.messages[: index + 1], chat.tools)
            if not answered.startswith(text):
                yield tokenize_spans(self.tokenizer, text, spans, False)
                spans = []
            text = answered
            spans.append((_shared_length(asked, answered), len(answered)))
        yield tokenize_spans(self.tokenizer, text, spans, False)

    def reads(self, key: str) -> bool:
        """Whether the template names `tools`, or this key of a message."""
        return any(name in self.text for name in (REASONING_KEYS if key in REASONING_KEYS else [key]))

    def shows(self, role: str) -> bool:
        if role not in self._shown_roles:
            call = _with_call_style(_CALL, *self._call_style) if role == "tool" else _CALL
            probes = {"system": [{"role": "system", "content": _NEXT}, _QUESTION], "tool": [_QUESTION, call, _RESULT]}
            self._shown_roles[role] = True
            with contextlib.suppress(DataError):
                self._shown_roles[role] = role not in probes or _NEXT in self._render(probes[role], opens_answer=True)
        return self._shown_roles[role]

    @functools.cached_property
    def drops_thoughts(self) -> bool:
        """Whether the template removes a `<think>` block from the last answer."""
        thoughtful = _ANSWER | {"content": f"<think>\n{_NEXT}\n</think>\n\n{_ANSWERED}"}
        with contextlib.suppress(DataError):
            return _NEXT not in self._render([_QUESTION, thoughtful])
        return False

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer and a tool call. Empty if an answer ends with several tokens."""
        if self._needs_eos:
            return [end_token_of(self.tokenizer)]
        if self._format.end_id is None:
            return []
        ends = [self._format.end_id]
        with contextlib.suppress(DataError):
            (call,) = self.examples(Chat([_QUESTION, _CALL], [{"type": "function", "function": _FUNCTION}]))
            ends += filter(self._is_marker, call.ids[call.is_target][-1:].tolist())
        return list(dict.fromkeys(ends))


def _with_call_style(message: Message, as_text: bool, no_content: str | None) -> Message:
    """The message, with its tool calls in the form that `_call_style` has found."""
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if as_text:
        texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str) for call in calls)
        calls = [call | {"function": call["function"] | {"arguments": x}} for call, x in zip(calls, texts, strict=True)]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}


def _answers(chat: Chat) -> list[int]:
    return [index for index, message in enumerate(chat.messages) if index and message["role"] == "assistant"]
