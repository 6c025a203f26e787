"""A conversation in a model's own chat template, for `generate --chat`."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.options import option
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

Message = dict[str, str]
Reply = Callable[[list[int], int], Iterable[int]]  # from a prompt and the most new tokens, to those tokens


@dataclasses.dataclass
class ChatFlags:
    chat: bool = option(False, "Reply to each line of the standard input, in the model's chat template.")
    system: str | None = option(None, "With --chat, the system message. Default: the template's.")


def require_template(tokenizer: MegatronTokenizer, flag: str = "--chat") -> Any:
    """Returns the tokenizer of transformers, which applies the template."""
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.tokenizer.chat_template):
        raise ConfigError(
            f"{flag} needs a chat template, and this model's tokenizer has none, as is usual for a base model. Drop "
            f"{flag}, or add --tokenizer-type HuggingFaceTokenizer --tokenizer-model DIR with a tokenizer that has one"
        )
    return tokenizer.tokenizer


def render(tokenizer: MegatronTokenizer, messages: Sequence[Message], asks_for_reply: bool = True) -> str:
    """Without `asks_for_reply`, the last message is left open for the model to continue."""
    apply = require_template(tokenizer).apply_chat_template
    try:
        return apply(
            list(messages),
            tokenize=False,
            add_generation_prompt=asks_for_reply,
            continue_final_message=not asks_for_reply,
        )
    except Exception as error:  # a template can raise anything
        fix = "leave out the system message" if messages[0]["role"] == "system" else "correct the template"
        raise DataError(f"the model's chat template fails on this conversation ({error}); {fix}") from None


def plain_text(tokenizer: MegatronTokenizer, tokens: list[int]) -> str:
    """The text of the tokens, without special tokens."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.tokenizer.decode(tokens, skip_special_tokens=True)
    return tokenizer.detokenize(tokens)


def user_turns(first: str | None) -> Iterator[str]:
    """`first`, and then each line of the standard input that is not empty."""
    if first:
        yield first
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
            line.encode()  # some locales let bad bytes through
        except UnicodeError:
            raise DataError(f"the input is not {sys.stdin.encoding} text; convert it, for example with iconv") from None
        if not line:
            return
        if text := line.removeprefix("\ufeff").strip():
            yield text


def _print_as_it_comes(tokenizer: MegatronTokenizer, tokens: Iterable[int]) -> tuple[str, int]:
    """Returns the text, and the number of its tokens."""
    so_far, shown, text = list[int](), "", ""
    for token in tokens:
        so_far.append(token)
        text = plain_text(tokenizer, so_far)
        # The next token may complete a character, or take a space away.
        if (settled := text.rstrip("\ufffd").strip()).startswith(shown):
            print(settled[len(shown) :], end="", flush=True)
            shown = settled
    print(text.strip()[len(shown) :], flush=True)
    return text.strip(), len(so_far)


def converse(
    tokenizer: MegatronTokenizer, reply: Reply, turns: Iterable[str], system: str | None, positions: int, most: int
) -> None:
    """Prints a reply of up to `most` tokens to each turn. The whole conversation must fit into `positions`."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        # The template writes the special tokens itself.
        prompt = require_template(tokenizer).encode(
            render(tokenizer, messages), add_special_tokens=False, verbose=False
        )
        if (room := positions - len(prompt)) < 1:
            raise DataError(
                f"the conversation has {len(prompt)} tokens, and the model's context of {positions} is full; start a "
                "new one, or write less"
            )
        text, count = _print_as_it_comes(tokenizer, reply(prompt, min(room, most)))
        if count == min(room, most):
            limit = f"the model's context of {positions} tokens" if room <= most else f"--max-new-tokens {most}"
            print(f"the reply was cut off by {limit}", file=sys.stderr)
        messages.append({"role": "assistant", "content": text})
