"""Chooses the chat template that a name, a file or the tokenizer gives."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_npu.errors import ConfigError, DataError, named
from megatron_npu.training.data.chats.chat import REASONING_KEYS, Chat, end_token_of
from megatron_npu.training.data.chats.jinja import JinjaTemplate
from megatron_npu.training.data.chats.named import JINJA_START, LAYOUTS, NamedTemplate

NO_TEMPLATE = "empty"
# MindSpeed-LLM's template names for which the tokenizer's own template is used.
_OWN_NAMES = ("gpt", "glm4_moe")
# Jinja for `not chat.is_plain`.
_NEEDS_OWN = " or ".join(
    [
        "tools",
        '(messages | selectattr("role", "equalto", "tool") | list)',
        *(f'(messages | selectattr("{key}") | list)' for key in ("tool_calls", *REASONING_KEYS)),
    ]
)
# An export of a named template has these tags around the tokenizer's own template, which renders chats with tools.
_IF_OWN, _ELSE_NAMED = f"{{% if {_NEEDS_OWN} %}}\n", "{%+ else %}\n"


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """With no `template`, a response follows its prompt directly."""

    tokenizer: Any
    template: NamedTemplate | JinjaTemplate | None
    for_tools: JinjaTemplate | None = None  # for chats with tools or reasoning, if `template` cannot render them
    name: str | None = None  # as the user gave it; None for the tokenizer's own
    remarks: tuple[str, ...] = ()  # notices about the choice of template

    @classmethod
    def choose(cls, tokenizer: Any, name: str | None, thinking: str = "none") -> "ChatFormat":
        """`tokenizer` comes from transformers. `name` is a template's name, a Jinja file, `empty`, or None."""
        chosen = cls._choose(tokenizer, name, thinking)
        if thinking == "none" or (isinstance(chosen.template, NamedTemplate) and chosen.template.layout.thinks):
            return chosen
        notice = "--enable-thinking has no effect, as only the template qwen3 reads it"
        return dataclasses.replace(chosen, remarks=(*chosen.remarks, notice))

    @classmethod
    def _choose(cls, tokenizer: Any, name: str | None, thinking: str) -> "ChatFormat":
        flag = named("--prompt-type")
        if name == NO_TEMPLATE:
            return cls(tokenizer, None, name=name)
        if name is not None and (os.path.isfile(name) or name not in (*LAYOUTS, *_OWN_NAMES)):
            given = JinjaTemplate(tokenizer, _read(name), f"the chat template {name}")
            return cls(tokenizer, given, _without_named(given), name)
        own, for_tools = _own_template(tokenizer, None), _without_named(_own_template(tokenizer, [{}]))
        if name is None:
            return cls(tokenizer, own, for_tools)
        if name in LAYOUTS:
            notice = (
                "warning: the template qwen3 puts a thought, if only an empty one, in every answer. Qwen3's own has "
                f"none before the last question, and Instruct-2507's none at all; drop {flag} to use the tokenizer's"
            )
            notices = (notice,) * LAYOUTS[name].thinks
            return cls(tokenizer, NamedTemplate(tokenizer, name, thinking), for_tools, name, notices)
        if own is None:
            raise ConfigError(
                f"{flag} {name} stands for the tokenizer's own chat template, and it has none; give the tokenizer of "
                f"the chat model, or give {flag} a .jinja file"
            )
        return cls(tokenizer, own, for_tools, remarks=(f"{flag} {name} uses the tokenizer's own chat template",))

    @property
    def notices(self) -> list[str]:
        """The lines to print at start-up."""
        with contextlib.suppress(DataError):  # plain text needs no working template
            if self.template and not self.end_ids:
                warning = "warning: no single token ends an answer in this template, so an export cannot stop by itself"
                return [*self.remarks, warning]
        return list(self.remarks)

    def template_for(self, chat: Chat) -> NamedTemplate | JinjaTemplate:
        if self.template is None:
            raise DataError(
                f"a chat needs a chat template, and there is none; give {named('--prompt-type')} a name or a Jinja file"
            )
        if not isinstance(self.template, NamedTemplate):
            is_special = chat.tools or (not chat.is_plain and self.template.text.startswith(_IF_OWN))
            return self.for_tools if is_special and self.for_tools else self.template
        if chat.is_plain:
            return self.template
        if self.for_tools is None:
            raise DataError(
                f"the template {self.name} has no place for tools or reasoning_content, and the tokenizer has no "
                f"template of its own; give {named('--prompt-type')} a .jinja file, or remove the record"
            )
        return self.for_tools

    def unused(self, chat: Chat) -> Iterator[str]:
        """Describes each part of the chat that the template leaves out."""
        template = self.template and self.template_for(chat)
        jinja = template if isinstance(template, JinjaTemplate) else None
        if chat.tools and not (jinja and jinja.reads("tools")):
            yield "the field 'tools'"
        for message in chat.messages:
            for key in message.keys() - {"role", "content", "weight"}:
                if message[key] not in ("", [], {}) and not (jinja and jinja.reads(key)):
                    yield f"a message's field {key!r:.60}"
            if message.get("weight", 1) not in (0, 1):
                yield "a 'weight' other than 0 or 1"
            if jinja and not jinja.shows(message["role"]):
                yield f"a {message['role']} message, which the template leaves out,"
            if jinja and message["role"] == "assistant" and "</think>" in message["content"] and jinja.drops_thoughts:
                yield "an answer's <think> part, which the template leaves out,"

    @property
    def eos(self) -> int:
        return self.template.end_ids[0] if isinstance(self.template, NamedTemplate) else end_token_of(self.tokenizer)

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which generation should stop, for a model that was tuned in this format."""
        return self.template.end_ids if self.template else [self.eos]

    def jinja(self, pairs: bool = False) -> str | None:
        """The template for an export. None if it is the tokenizer's own."""
        if self.name is None:
            return None
        if self.template is None:
            added = self.tokenizer.encode("")
            start = self.tokenizer.bos_token if added[:1] == [self.tokenizer.bos_token_id] else ""
            turns = '{% for m in messages %}{{ m.content ~ (eos_token if m.role == "assistant" else "") }}{% endfor %}'
            return f"{{{{ {json.dumps(start, ensure_ascii=False)} }}}}{turns}"
        if isinstance(self.template, JinjaTemplate):
            return self.template.text
        fixed = self.template.jinja(pairs)
        if self.for_tools is None:
            return fixed
        return _IF_OWN + self.for_tools.text.removesuffix("\n") + _ELSE_NAMED + fixed + "\n{%- endif %}"


def _own_template(tokenizer: Any, tools: Any) -> JinjaTemplate | None:
    if not tokenizer.chat_template:
        return None
    name = f"the chat template of {tokenizer.name_or_path or 'the tokenizer'}"
    try:
        return JinjaTemplate(tokenizer, tokenizer.get_chat_template(tools=tools), name)
    except ValueError:
        raise ConfigError(
            f"the tokenizer has several chat templates, and none is named default; give {named('--prompt-type')} one "
            "as a .jinja file"
        ) from None


def _without_named(template: JinjaTemplate | None) -> JinjaTemplate | None:
    """Removes the named template that an export added. A resumed run may get its tokenizer from such an export."""
    if template is None or template.text.startswith(JINJA_START):
        return None
    if not template.text.startswith(_IF_OWN):
        return template
    own = template.text.removeprefix(_IF_OWN).rpartition(_ELSE_NAMED)[0]
    return JinjaTemplate(template.tokenizer, own + "\n", template.name)  # Jinja drops a last line break


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        names = ", ".join([*LAYOUTS, *_OWN_NAMES])
        raise ConfigError(
            f"{named('--prompt-type')} is {path!r:.200}, which is neither one of {names} nor a "
            f"readable Jinja file ({error!s:.200}); remove it to use the tokenizer's own, or give `empty` for none"
        ) from None
