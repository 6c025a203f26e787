"""A tokenizer of single characters and chat markers, and ways to read what an encoder gives."""

import itertools
import json
import string

import pytest

from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

BAR = "\N{FULLWIDTH VERTICAL LINE}"
MARKERS = f"""<s> </s> <|im_start|> <|im_end|> <|eot_id|> <|start_header_id|> <|end_header_id|> <{BAR}User{BAR}>
    <{BAR}Assistant{BAR}> <think> </think> <user> <assistant> <system> <tool> <end>""".split()
OWN = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def letter_tokenizer(template=OWN, **tokens):
    """Its one merge, of two line breaks, shows whether two pieces were tokenized together."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {text: number for number, text in enumerate([*MARKERS, *string.printable, *"用户", "\n\n"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\n", "\n")]))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(MARKERS)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"} | tokens
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)


def saved_tokenizer(folder, template=OWN):
    letter_tokenizer(template).save_pretrained(folder)
    return HuggingFaceTokenizer(str(folder))


def text_of(tokenizer, ids, takes_loss):
    """With the tokens that take loss between bars."""
    runs = itertools.groupby(zip(map(int, ids), map(bool, takes_loss), strict=True), lambda pair: pair[1])
    texts = ((loss, "".join(tokenizer.convert_ids_to_tokens([token for token, _ in run]))) for loss, run in runs)
    return "".join(f"¦{text}¦" if loss else text for loss, text in texts)


def turns(*texts, system=None):
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
