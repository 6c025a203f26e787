"""Presents the sharded model to lm-evaluation-harness. This module needs the `eval` extra."""

import collections
import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError, raise_config_problems
from megatron_npu.options import value_problems
from megatron_npu.tools import chat
from megatron_npu.tools.evaluate.coordinator import Coordinator, Sampling, ScoredRow
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.tools.generate import GenerateFlags, follow_generation_config
from megatron_npu.training.hugging_face import read_assets
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")


def _in_rounds(items: Sequence[Any], size: int, what: str) -> Iterator[Sequence[Any]]:
    for first in tqdm(range(0, len(items), size), what, disable=None, leave=False):
        yield items[first : first + size]


class HarnessModel(TemplateLM):
    def __init__(self, coordinator: Coordinator, source: Source, tokenizer: MegatronTokenizer) -> None:
        super().__init__()
        self.coordinator, self.source, self.args, self.ours = coordinator, source, source.request.args, tokenizer
        self.tokenizer = tokenizer.tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None
        self.max_length = self.args.seq_length

    @property
    def eot_token_id(self) -> int:
        return self.ours.eod

    @functools.cached_property
    def prefix_token_id(self) -> int:
        """The token that precedes a text that has no context."""
        with contextlib.suppress(DataError, NotImplementedError):  # a tokenizer raises for a token that it lacks
            first = getattr(self.ours, "bos", None) if self.tokenizer is None else self.tokenizer.bos_token_id
            if first is not None and first >= 0:
                return first
        return self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return type(self.ours).__name__

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return chat.render(self.ours, chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        if self.tokenizer is None:
            tokens = list(self.ours.tokenize(string))
        else:
            if add_special_tokens is None:  # a chat template has put the first token there already
                add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
            tokens = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        if beyond := [token for token in tokens if not 0 <= token < self.args.padded_vocab_size]:
            raise DataError(f"a task has token {beyond[0]}, outside the model's vocabulary; check the tokenizer flags")
        return tokens

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        # Answers of one token, such as the letters of a multiple choice, have the same input and share a row.
        by_input = collections.defaultdict(list)
        for number, (texts, context, answer) in enumerate(requests):
            if not 0 < len(answer) <= self.max_length:
                raise DataError(
                    f"the answer {texts[1]!r:.80} has {len(answer)} tokens of its own, and only 1 to --seq-length "
                    f"{self.max_length} can be scored; correct the task, or raise that flag"
                )
            whole = (context or [self.prefix_token_id]) + answer
            by_input[tuple(whole[-self.max_length - 1 : -1])].append(number)

        results: dict[int, tuple[float, bool]] = {}
        longest_first = sorted(by_input, key=len, reverse=True)
        for inputs in _in_rounds(longest_first, self.coordinator.scored_rows_at_once, "scoring"):
            rows = [ScoredRow(tokens, [], []) for tokens in inputs]
            for tokens, positions, targets in rows:
                for answer in (requests[number][2] for number in by_input[tuple(tokens)]):
                    positions += range(len(tokens) - len(answer), len(tokens))
                    targets += answer
            if not (scores := self.coordinator.score(rows).double()).isfinite().all():
                raise DataError("the model's logits are not finite; use an earlier checkpoint, or try --fp32")
            numbers = [number for tokens in inputs for number in by_input[tokens]]
            for number, own in zip(numbers, scores.split([len(requests[n][2]) for n in numbers]), strict=True):
                results[number] = float(own[:, 0].sum()), bool(own[:, 1].all())
        return [results[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                context, answer = utils.make_disjoint_window(window)
                windows.append((None, context, answer))
        totals = [0.0] * len(requests)
        for number, (log_prob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_prob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_rules = collections.defaultdict(list)
        for number, request in enumerate(requests):
            by_rules[json.dumps(request.args[1], sort_keys=True, default=str)].append(number)
        texts: dict[int, str] = {}
        for numbers in by_rules.values():
            sampling = self._sampling(requests[numbers[0]].args[1])
            room = self.max_length - sampling.flags.max_new_tokens
            prompts = [(n, self.tok_encode(requests[n].args[0])[-room:] or [self.prefix_token_id]) for n in numbers]
            prompts.sort(key=lambda prompt: -len(prompt[1]))
            for some in _in_rounds(prompts, self.coordinator.prompts_at_once, "generating"):
                for (number, _), tokens in zip(some, self.coordinator.generate(some, sampling), strict=True):
                    text = self.coordinator.decode(tokens)
                    texts[number] = postprocess_generated_text(text, list(sampling.until), None)
        return [texts[number] for number in range(len(requests))]

    def _sampling(self, generation_kwargs: dict[str, Any]) -> Sampling:
        rules = dict(normalize_gen_kwargs(generation_kwargs))
        until, count, draws = rules.pop("until"), rules.pop("max_gen_toks"), rules.pop("do_sample")
        flags = GenerateFlags(self.args.load, "", count, temperature=1, top_k=0, top_p=1, greedy=not draws)
        given = {key: value for key in _SAMPLING_KEYS if (value := rules.pop(key, None)) is not None}
        flags = dataclasses.replace(flags, seed=self.args.seed, **given)
        raise_config_problems(f"in a task's generation_kwargs, {problem}" for problem in value_problems(flags))
        if unknown := [key for key, value in rules.items() if (key, value) != ("num_beams", 1)]:
            raise ConfigError(f"a task's generation_kwargs has {', '.join(unknown)}, which is not supported; remove it")
        if not 0 < count < self.max_length:
            raise ConfigError(
                f"a task generates up to {count} tokens, and a prompt must fit beside them into --seq-length "
                f"{self.max_length}; raise that flag, or change the task's max_gen_toks"
            )
        ends = [*follow_generation_config(flags, read_assets(self.source.assets)), self.eot_token_id]
        return Sampling(flags, ends, [stop for stop in until if stop])
