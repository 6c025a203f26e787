"""MindSpeed-LLM's fixed chat formats, with its token ids, and each as Jinja for an export."""

import dataclasses
import json
from typing import Any

import numpy as np

from megatron_npu.errors import ConfigError, named
from megatron_npu.training.data.chats.chat import Chat, Example, end_token_of
from megatron_npu.training.data.chats.messages import check_order

BOS, EOS = "BOS", "EOS"
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
JINJA_START = '{%- set has_system = messages[0].role == "system" %}\n'  # identifies an exported template
Pieces = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each piece is tokenized alone. `{}` stands for the message's text, and BOS and EOS for those ids."""

    system: str
    prompt: Pieces
    answer: Pieces = ("{}", EOS)
    start: Pieces = (BOS,)
    separator: Pieces = ()  # before each prompt but the first
    default_system: str = ""
    is_system_in_prompt: bool = False
    eos: str | None = None  # in place of the tokenizer's
    thinks: bool = False
    cuts: bool = False  # whether preprocessing cuts a long record, or drops it


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_CHAT_ML = Layout(
    "<|im_start|>system\n{}<|im_end|>\n",
    ("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",),
    start=(),
    eos="<|im_end|>",
)
_DEEPSEEK_2 = Layout("{}\n\n", ("User: {}\n\nAssistant:",))
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
LAYOUTS = {
    "qwen3": dataclasses.replace(_CHAT_ML, answer=("{}<|im_end|>\n",), thinks=True, cuts=True),
    "qwen": dataclasses.replace(_CHAT_ML, separator=("\n",), default_system="You are a helpful assistant."),
    "deepseek3": Layout("{}", (f"<{_BAR}User{_BAR}>{{}}<{_BAR}Assistant{_BAR}>",)),
    "deepseek2": _DEEPSEEK_2,
    "deepseek2-lite": _DEEPSEEK_2,
    "llama3": Layout(
        _header("system") + "{}<|eot_id|>", (_header("user") + "{}<|eot_id|>" + _header("assistant"),), eos="<|eot_id|>"
    ),
    "llama2": Layout("<<SYS>>\n{}\n<</SYS>>\n\n", (BOS, "[INST] {} [/INST]"), start=(), is_system_in_prompt=True),
    "cpm": Layout("{}", ("<用户>{}<AI>",)),
}


def _without_thought(text: str) -> str:
    if "</think>" not in text:
        return text
    return (text.split("<think>")[0] if "<think>" in text else "") + text.split("</think>")[-1].lstrip("\n")


class NamedTemplate:
    """`thinking` is the value of --enable-thinking."""

    def __init__(self, tokenizer: Any, name: str, thinking: str = "none") -> None:
        self.tokenizer, self.name, self.thinking, self.layout = tokenizer, name, thinking, LAYOUTS[name]
        layout, fix = self.layout, f"give the model's own tokenizer, or change {named('--prompt-type')}"
        ends = self._tokenize(layout.eos) if layout.eos else [end_token_of(tokenizer)]
        if layout.eos and tokenizer.convert_ids_to_tokens(ends) != [layout.eos]:
            raise ConfigError(f"the template {name} ends answers with {layout.eos}, which the tokenizer lacks; {fix}")
        if BOS in layout.start + layout.prompt and tokenizer.bos_token_id is None:
            raise ConfigError(f"the template {name} begins with a start token, which the tokenizer lacks; {fix}")
        self.end_ids = ends
        self._special = {BOS: tokenizer.bos_token_id, EOS: ends[0]}

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []

    def _ids(self, pieces: Pieces, text: str = "") -> list[int]:
        parts = (
            [self._special[each]] if each in self._special else self._tokenize(each.format(text)) for each in pieces
        )
        return [token for part in parts for token in part]

    def examples(self, chat: Chat) -> list[Example]:
        check_order(chat.messages, joins_results=True)
        layout, messages = self.layout, chat.messages
        first = int(messages[0]["role"] == "system")
        system = (messages[0]["content"] if first else "") or layout.default_system
        runs = [(self._ids(layout.start), False)]
        if system and not layout.is_system_in_prompt:
            runs.append((self._ids((layout.system,), system), False))
        for index in range(first + 1, len(messages), 2):
            question, answer = messages[index - 1]["content"], messages[index]["content"]
            if index > first + 1:
                runs.append((self._ids(layout.separator), False))
            elif system and layout.is_system_in_prompt:
                question = layout.system.format(system) + question
            runs.append((self._ids(layout.prompt, question), False))
            is_history = chat.is_side and index < len(messages) - 1
            if layout.thinks and (is_history or self.thinking == "false"):
                answer = _without_thought(answer)
            if layout.thinks and not is_history and "</think>" not in answer:
                runs.append((self._tokenize(_EMPTY_THOUGHT), self.thinking == "true" and chat.takes_loss(index)))
            runs.append((self._ids(layout.answer, answer), chat.takes_loss(index)))
        is_target = np.repeat([takes_loss for _, takes_loss in runs], [len(ids) for ids, _ in runs])
        is_target[:1] = False
        return [Example(np.array([token for ids, _ in runs for token in ids], np.int32), is_target)]

    def _expression(self, pieces: Pieces, text: str = "") -> str:
        """Jinja for the text of these pieces, where `text` is that for the message."""
        terms = []
        for piece in pieces:
            piece = self.tokenizer.convert_ids_to_tokens(self._special[piece]) if piece in self._special else piece
            terms.append(f" ~ {text} ~ ".join(json.dumps(part, ensure_ascii=False) for part in piece.split("{}")))
        return " ~ ".join(terms) or '""'

    def jinja(self, pairs: bool) -> str:
        """Renders the text that `examples` tokenizes. `enable_thinking` decides whether a prompt closes the thought."""
        layout, thought = self.layout, self._expression((_EMPTY_THOUGHT,))
        system = f'({self._expression((layout.system,), "system")} if system else "")'
        question = f'({system} if loop.first else "") ~ m.content' if layout.is_system_in_prompt else "m.content"
        history = "(add_generation_prompt or not loop.last)" if pairs else "false"
        lines = [
            f"{{% set system = (has_system and messages[0].content) or {json.dumps(layout.default_system)} %}}",
            f"{{{{ {self._expression(layout.start)} }}}}",
            *([] if layout.is_system_in_prompt else [f"{{{{ {system} }}}}"]),
            "{% for m in messages[1 if has_system else 0:] %}",
            '{% if m.role == "user" %}',
            f'{{{{ "" if loop.first else {self._expression(layout.separator)} }}}}',
            f"{{{{ {self._expression(layout.prompt, question)} }}}}",
            '{% elif m.role == "assistant" %}',
            "{% set answer = m.content %}",
        ]
        if layout.thinks:
            lines += [
                f'{{% if "</think>" in answer and {"true" if self.thinking == "false" else history} %}}',
                '{% set before = answer.split("<think>")[0] if "<think>" in answer else "" %}',
                '{% set answer = before ~ answer.split("</think>")[-1].lstrip("\\n") %}',
                "{% endif %}",
                f'{{{{ "" if "</think>" in answer or {history} else {thought} }}}}',
            ]
        lines += [
            f"{{{{ {self._expression(layout.answer, 'answer')} }}}}",
            "{% else %}",
            f'{{{{ raise_exception("the format {self.name} has no place for this message: " ~ m.role) }}}}',
            "{% endif %}",
            "{% endfor %}",
        ]
        if layout.thinks:
            thinks = f"enable_thinking | default({str(self.thinking == 'true').lower()})"
            lines.append(f'{{{{ {thought} if add_generation_prompt and not ({thinks}) else "" }}}}')
        # A minus in each opening bracket keeps the line breaks out of the text.
        return JINJA_START + "\n".join(f"{line[:2]}-{line[2:]}" for line in lines)
