"""Brings the messages of ShareGPT and OpenAI records into one form, and checks their order."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_npu.errors import DataError
from megatron_npu.training.data.chats.chat import BrokenRecord, Message
from megatron_npu.training.data.preprocessing.columns import find_name, is_misencoded

TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}
_CALL = "function_call"
_ROLE_OF_TAG = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": _CALL,
}
_OPENAI_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def text_of(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BrokenRecord(f"{what} is {value!r:.40}, not text; correct or remove the record")
    if is_misencoded(value):
        raise DataError(f"{what} is not valid UTF-8; save the file as UTF-8, or remove the record")
    return value


def message_of(role: str, content: Any) -> Message:
    return {"role": role, "content": text_of(content, f"the {role}'s part")}


def decoded(value: Any, what: str) -> Any:
    """Tables, and OpenAI's own files, hold lists and objects as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise BrokenRecord(f"{what} is {value!r:.40}, which is not JSON; correct or remove the record") from None
    text_of(json.dumps(value, ensure_ascii=False, default=str), what)
    return value


def list_of(value: Any, what: str) -> Any:
    return decoded(value, what) if isinstance(value, str) and value.lstrip().startswith("[") else value


def tools_of(value: Any) -> list[Any] | None:
    tools = decoded(value, "the list of tools") or []
    tools = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRecord(f"the list of tools is {value!r:.40}; write each tool as an object")
    return tools or None


def _calls(value: Any) -> list[Message]:
    given, calls = decoded(value, "a tool call"), []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BrokenRecord(f'a tool call is {call!r:.40}; write it as {{"name": ..., "arguments": ...}}')
        function = function | {"arguments": decoded(function.get("arguments"), "a tool call's arguments") or {}}
        calls.append({"type": "function", **(call if "function" in call else {}), "function": function})
    return calls


def weight_of(value: Any) -> float:
    try:
        return float(1 if value in (None, "") else value)
    except (TypeError, ValueError, OverflowError):
        raise BrokenRecord(f"a weight is {value!r:.40}; write 0 or 1") from None


def _joined(content: Any) -> Any:
    """OpenAI's content may be a list of parts."""
    parts = [part.get("text") if isinstance(part, dict) else None for part in content] if type(content) is list else ()
    return "".join(map(str, parts)) if parts and all(isinstance(part, str) for part in parts) else content


def read_messages(given: Any, tags: Mapping[str, str], is_legacy: bool = False) -> list[Message]:
    """OpenAI's names are accepted as well as those in `tags`. `is_legacy` leaves calls and weights undecoded."""
    given = list_of(given, "the chat")
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise BrokenRecord(f'the chat is {given!r:.40}; write it as a list of {{"role": ..., "content": ...}}')
    names = TAGS | dict(tags)
    roles = _OPENAI_ROLES | {names[tag].lower(): role for tag, role in _ROLE_OF_TAG.items() if names[tag]}
    messages = []
    for message in given:
        rest = {key: value for key, value in message.items() if value is not None}
        role, content = (
            rest.pop(find_name(rest, [tags[tag]] if tag in tags else [usual, TAGS[tag]]), None)
            for tag, usual in (("role_tag", "role"), ("content_tag", "content"))
        )
        if str(role).lower() not in roles:
            raise BrokenRecord(f"a message has the role {role!r:.40}; use one of {', '.join(roles)}")
        if (role := roles[str(role).lower()]) == _CALL:
            role, content, rest["tool_calls"] = "assistant", "", content or "null"
        content = "" if content is None and "tool_calls" in rest else _joined(content)
        if not is_legacy:
            if calls := rest.pop("tool_calls", None):
                rest["tool_calls"] = _calls(calls)
            if "weight" in rest:
                rest["weight"] = weight_of(rest["weight"])
        messages.append(rest | message_of(role, content))
    return messages


def check_order(messages: list[Message], joins_results: bool) -> None:
    """After the system message, the user (or a tool) and the assistant must alternate, and the assistant is last."""
    roles = [message["role"] for message in messages]
    turns = roles[roles[:1] == ["system"] :]
    if joins_results:
        turns = [role for at, role in enumerate(turns) if not (role == "tool" and at and turns[at - 1] == "tool")]
    is_alternating = set(turns[::2]) <= {"user", "tool"} and set(turns[1::2]) == {"assistant"}
    if not is_alternating or len(turns) % 2 or (joins_results and turns[0] != "user"):
        raise BrokenRecord(
            f"the roles are {', '.join(roles) or 'none':.100}; begin with the user, take turns with the assistant, "
            "and end with an answer"
        )
