"""Turns a record (text, a prompt with its response, a chat or a pair) into token ids, and says which take loss."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from megatron_npu.errors import DataError
from megatron_npu.training.data.chats.chat import BrokenRecord, Chat, Example, tokenize_spans
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.jinja import JinjaTemplate
from megatron_npu.training.data.chats.named import NamedTemplate
from megatron_npu.training.data.chats.schema import Schema
from megatron_npu.training.data.tally import Tally

NO_LOSS = "as no token takes loss"


class Encoder:
    """Used by both engines. `template` may also be Jinja text, and `schema` a mapping from part to column."""

    def __init__(self, tokenizer: Any, template: ChatFormat | str | None, schema: Schema | Mapping[str, str]) -> None:
        if not isinstance(template, ChatFormat):
            template = ChatFormat(tokenizer, JinjaTemplate(tokenizer, template) if template else None)
        self.tokenizer, self.format = tokenizer, template
        self.schema = schema if isinstance(schema, Schema) else Schema(schema)

    def examples(self, place: str, record: Any, tally: Tally | None = None) -> list[Example]:
        """At least one example; for a pair, the chosen and the rejected. Unused fields are counted in `tally`."""
        try:
            return self._examples(record, tally or Tally())
        except DataError as error:
            raise (BrokenRecord if isinstance(error, BrokenRecord) else DataError)(f"{place}: {error}") from None

    def _examples(self, record: Any, tally: Tally) -> list[Example]:
        parsed = self.schema.parse(record)
        chats = [content for content in parsed.contents if isinstance(content, Chat)]
        # If either side of a pair has tools or reasoning, both sides use the template for such chats.
        non_plain = next((chat for chat in chats if not chat.is_plain), None)
        examples = [example for content in parsed.contents for example in self._encode(content, non_plain)]
        unused = {f"the field {key!r:.60}" for key in parsed.unused}
        unused.update(name for chat in chats for name in self.format.unused(chat))
        tally.note_unused((name, 1) for name in sorted(unused))
        if isinstance(self.format.template, NamedTemplate):
            tally.by_own_template += non_plain is not None
        if parsed.takes_loss:
            return examples
        return [dataclasses.replace(each, is_target=np.zeros_like(each.is_target)) for each in examples]

    def _encode(self, content: str | Chat, non_plain: Chat | None) -> list[Example]:
        if isinstance(content, str):
            return [self._plain("", content)]
        if content.is_prompt and self.format.template is None:
            return [self._plain(*(message["content"] for message in content.messages))]
        template = self.format.template_for(non_plain or content)
        if self.schema.is_legacy and isinstance(self.format.template, JinjaTemplate):
            return list(self.format.template.legacy_examples(content))
        return template.examples(content)

    def _plain(self, prompt: str, response: str) -> Example:
        example = tokenize_spans(self.tokenizer, prompt + response, [(len(prompt), len(prompt + response))], True)
        length, end = len(example.ids), self.format.eos
        while length and example.ids[length - 1] == end:
            length -= 1
        return example.keeping(np.arange(length)).ended_with(end, bool(response))
