"""Finds the parts of a record among its fields, and makes a text, a chat or a pair of chats of them."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from megatron_npu.errors import ConfigError, DataError, named
from megatron_npu.training.data.chats import messages as forms
from megatron_npu.training.data.chats.chat import BrokenRecord, Chat, Message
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
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_SIDES = ("chosen", "rejected")
_KINDS = ({"messages"}, {"prompt", "response"}, {"text"})

# The parts that each of MindSpeed-LLM's handlers reads. One with no key is read only if it is mapped.
_ALPACA = {"prompt": "instruction", "query": "input", "system": "", "history": "", "tools": ""}
_SHAREGPT = {"messages": "conversations", "system": "", "tools": ""}
_PAIR = {side: side for side in _SIDES}
HANDLERS = {
    "AlpacaStyleInstructionHandler": _ALPACA | {"response": "output"},
    "SharegptStyleInstructionHandler": _SHAREGPT,
    "OpenAIInstructionHandler": {"messages": "messages", "tools": "tools", "system": ""},
    "AlpacaStylePairwiseHandler": _ALPACA | {"response": ""} | _PAIR,
    "SharegptStylePairwiseHandler": _SHAREGPT | _PAIR,
}


def gives_pairs(handler: str) -> bool:
    return "chosen" in HANDLERS.get(handler, ())


@dataclasses.dataclass(frozen=True)
class Parsed:
    contents: list[str | Chat]  # one, or the two sides of a pair
    unused: list[str]
    takes_loss: bool = True


@dataclasses.dataclass(frozen=True)
class Schema:
    """Without a `handler`, each record's own keys say what it is. An empty name in `columns` turns a part off."""

    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    handler: str | None = None
    pairs: bool = False
    text_only: bool = False
    checks_order: bool = False
    is_legacy: bool = False
    """Read as release 0.1.0 did, which neither decoded tool calls nor honoured weights."""

    @classmethod
    def from_flags(cls, handler: str | None, map_keys: str | None, pairs: bool) -> "Schema":
        try:
            mapping = json.loads(map_keys or "{}")
        except (ValueError, RecursionError):
            mapping = None
        tags = (mapping.pop("tags", None) or {}) if isinstance(mapping, dict) else None
        columns = _names(mapping, HANDLERS[handler] if handler else COLUMNS, map_keys)
        return cls(columns, _names(tags, forms.TAGS, map_keys), handler, pairs, checks_order=True)

    @property
    def keys(self) -> dict[str, tuple[str, ...]]:
        """The keys that each part is looked for under."""
        if self.handler:
            return {part: (key,) for part, key in (HANDLERS[self.handler] | dict(self.columns)).items() if key}
        others = ("text", "response") if self.pairs else _SIDES
        is_text = self.text_only or set(self.columns) == {"text"}
        parts = ["text"] if is_text else [part for part in COLUMNS if part not in others]
        keys = {part: (self.columns[part],) if part in self.columns else COLUMNS[part] for part in parts}
        return {part: names for part, names in keys.items() if names != ("",)}

    def parse(self, record: Any) -> Parsed:
        if type(record) is str and "text" in self.keys:
            record = {self.columns.get("text", "text"): record}
        if not isinstance(record, dict):
            raise BrokenRecord(f"the record is {record!r:.40}; write it as an object with {self._wanted}")
        names = self._find(record)
        parts = {part: record[name] for part, name in names.items()}
        if (contents := self._contents(parts)) is None:
            if is_misencoded("".join(record)):
                raise DataError("the record's keys are not valid UTF-8; save the file as UTF-8")
            raise BrokenRecord(
                f"the record has values for {[key for key in record if record[key] is not None]!r:.200}, and needs "
                f"{self._wanted}; correct it, or set {named('--map-keys')}, as in {self._example_mapping}"
            )
        used = {name for part, name in names.items() if part not in parts}  # `_contents` takes out what it reads
        is_off = not self.is_legacy and record.get("weight") in (0, "0", "0.0")
        used |= {"weight"} if is_off or record.get("weight") in (1, "1", "1.0") else set()
        unused = [key for key, value in record.items() if key not in used and value not in (None, "", [], {})]
        return Parsed(contents, unused, not is_off)

    @property
    def _wanted(self) -> str:
        if self.handler:
            optional = ("query", "system", "history", "tools", *(["response"] if self.pairs else []))
            return " and ".join(keys[0] for part, keys in self.keys.items() if part not in optional)
        if self.pairs:
            return "chosen and rejected, after a prompt or messages"
        return "text" if self.text_only else "text, messages, or prompt and response"

    @property
    def _example_mapping(self) -> str:
        """Names the parts that make a whole record, so that a user has only the columns to fill in."""
        kind = next(kind for kind in (["prompt", "response"], ["messages"], ["text"]) if kind[0] in self._parts)
        return repr(json.dumps(dict.fromkeys([kind[0], *_SIDES] if self.pairs else kind, "COLUMN")))

    @property
    def _parts(self) -> Collection[str]:
        return HANDLERS[self.handler] if self.handler else ["text"] if self.text_only else COLUMNS

    def _find(self, record: Mapping[str, Any]) -> dict[str, str]:
        """The key of each part that the record has."""
        keys, filled = self.keys, [name for name, value in record.items() if value is not None]
        exact = {part for part in keys if any(key in filled for key in keys[part])}
        # If exact keys already form a complete record, keys in another letter case must not change its kind.
        is_whole = any(exact >= kind for kind in _KINDS)
        names = {}
        for part in keys:
            # A handler's prompt may be empty or null beside a query, but a record without the key has another form.
            is_needed = part == "prompt" if self.handler else part in self.columns
            if is_needed and find_name(record, keys[part]) is None:
                raise BrokenRecord(
                    f"the record has no key {keys[part][0]!r}, only {list(record)!r:.200}; correct it, or set "
                    f"{named('--map-keys')}"
                )
            is_wanted = part in exact or part in self.columns or not (is_whole and any(part in kind for kind in _KINDS))
            if is_wanted and (name := find_name(filled, keys[part])):
                names[part] = name
        return names

    def _contents(self, parts: dict[str, Any]) -> list[str | Chat] | None:
        has_prompt = "prompt" in parts or bool(self.handler and "query" in parts)
        if self.pairs:
            return self._pair(parts, has_prompt) if all(side in parts for side in _SIDES) else None
        if "messages" in parts:
            return [self._chat(self._messages(parts.pop("messages"), parts), parts)]
        if has_prompt and "response" in parts:
            turns = [*self._turns(parts), forms.message_of("assistant", parts.pop("response"))]
            return [self._chat(turns, parts, is_prompt=True)]
        return [forms.text_of(parts.pop("text"), "the text")] if "text" in parts else None

    def _chat(self, messages: list[Message], parts: dict[str, Any], is_prompt: bool = False) -> Chat:
        if self.checks_order or self.pairs:
            forms.check_order(messages, joins_results=not (self.handler or "").startswith("Sharegpt"))
        tools = parts.pop("tools", None)
        tools = tools if self.is_legacy else forms.tools_of(tools)
        return Chat(messages, tools, is_prompt and len(messages) == 2, self.pairs)

    def _messages(self, given: Any, parts: dict[str, Any]) -> list[Message]:
        """A leading system message overrides the `system` column."""
        messages = forms.read_messages(given, self.tags, self.is_legacy)
        has_own = bool(messages) and messages[0]["role"] == "system" and not self.is_legacy
        return messages if has_own else _system_messages(parts) + messages

    def _turns(self, parts: dict[str, Any]) -> list[Message]:
        """All that precedes the response."""
        prompt = forms.text_of(parts.pop("prompt", ""), "the prompt")
        if (query := parts.pop("query", None)) not in (None, ""):
            prompt += "\n" * bool(prompt or self.is_legacy) + forms.text_of(query, "the input")
        history = forms.list_of(parts.pop("history", None), "the history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BrokenRecord(f"the history is {history!r:.40}; write it as a list of [prompt, response] pairs")
        turns = _system_messages(parts)
        for asked, answered in history:
            turns += [forms.message_of("user", asked), forms.message_of("assistant", answered)]
        return [*turns, forms.message_of("user", prompt)]

    def _pair(self, parts: dict[str, Any], has_prompt: bool) -> list[str | Chat] | None:
        """A side is a text, a message, or a list of messages, which may hold the prompt too."""
        sides = [
            [forms.message_of("assistant", given)]
            if isinstance(given, str)
            else forms.read_messages(given if isinstance(given, list) else [given], self.tags)
            for given in map(parts.pop, _SIDES)
        ]
        if not all(sides) or sides[0][:-1] != sides[1][:-1]:
            raise BrokenRecord("chosen and rejected must be one answer each, after the same messages; correct them")
        is_prompt = False
        if sides[0][0]["role"] != "assistant":
            before = _system_messages(parts) if sides[0][0]["role"] != "system" else []
        elif "messages" in parts or isinstance(parts.get("prompt"), list):
            before = self._messages(parts.pop("messages" if "messages" in parts else "prompt"), parts)
        elif has_prompt:
            before, is_prompt = self._turns(parts), True
        else:
            return None
        tools = {"tools": parts.pop("tools", None)}
        return [self._chat(before + side, dict(tools), is_prompt) for side in sides]


def _system_messages(parts: dict[str, Any]) -> list[Message]:
    return [forms.message_of("system", system)] if (system := parts.pop("system", None)) else []


def _names(mapping: Any, known: Collection[str], typed: str | None) -> dict[str, str]:
    if not isinstance(mapping, dict) or not all(isinstance(name, str | None) for name in mapping.values()):
        raise ConfigError(
            f"--map-keys is {typed!r:.100}; give JSON from each role to its column, in single quotes, as in "
            """'{"prompt": "question", "response": "answer"}'"""
        )
    if unknown := [key for key, name in mapping.items() if name and key not in known]:
        raise ConfigError(
            f"--map-keys names {unknown[0]!r}, which is not a role that this command reads; write the role before its "
            f"column, and use one of {', '.join(known)}"
        )
    return {key: name or "" for key, name in mapping.items() if key in known}
