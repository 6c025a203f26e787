"""Rank 0 runs the harness and broadcasts its requests, so that all ranks compute on the same requests."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.rng import derive_seed
from megatron_npu.errors import UserError
from megatron_npu.tools.evaluate.model import Model, Rows
from megatron_npu.tools.generate import GenerateFlags, next_token

Result = TypeVar("Result")


class ScoredRow(NamedTuple):
    """One row of input, and for some of its positions the token whose probability is wanted."""

    tokens: Sequence[int]
    positions: list[int]
    targets: list[int]


@dataclasses.dataclass(frozen=True)
class Sampling:
    flags: GenerateFlags
    ends: Sequence[int]
    until: Sequence[str]


class Coordinator:
    """Call `score` and `generate` from the function that `lead` runs, with at most `*_at_once` rows or prompts."""

    def __init__(self, model: Model, vocab_size: int, decode: Callable[[list[int]], str]) -> None:
        args = model.engine.args
        self.model, self.vocab_size, self.decode, self.rows = model, vocab_size, decode, args.micro_batch_size
        self.prompts_at_once = self.rows * model.data_size
        self.scored_rows_at_once = self.prompts_at_once * (2 * args.pipeline_model_parallel_size - 1)
        self.is_computing = False

    def lead(self, work: Callable[[], Result]) -> Result | None:
        """All ranks must call it. Rank 0 runs `work`. The others execute its requests, and return None."""
        if ranks.rank() != 0:
            while (call := _broadcast(None)) is not None:
                if isinstance(call, UserError):
                    raise call
                self._execute(*call)
            return None
        try:
            result = work()
        except UserError as error:
            if not self.is_computing:  # or else the others are in a collective, and only `main` can stop them
                _broadcast(error)
            raise
        _broadcast(None)
        return result

    def score(self, items: Sequence[ScoredRow]) -> Tensor:
        """For each target of each row in order, its log-probability and whether it is the likeliest: [n, 2]."""
        return self._execute(*_broadcast(("_score", items)))

    def generate(self, prompts: Sequence[tuple[int, list[int]]], sampling: Sampling) -> list[list[int]]:
        """Each prompt comes with a number, which seeds its draws. The new tokens lack the end token."""
        return self._execute(*_broadcast(("_generate", prompts, sampling)))

    @torch.no_grad()
    def _execute(self, method: str, *arguments: Any) -> Any:
        self.is_computing = True
        result = getattr(self, method)(*arguments)
        self.is_computing = False
        return result

    def _merge_ranks(self, own: Tensor) -> Tensor:
        """Each value is 0 on all ranks but one, so the sum is exact."""
        own = own if self.model.reports else torch.zeros_like(own)
        return collectives.all_reduce(own, collectives.world(), what="the other ranks' answers").wait().cpu()

    def _share(self, first: int, end: int) -> tuple[range, int]:
        """This data-parallel rank's part of some requests, and the rows that every rank runs for them."""
        rows = math.ceil((end - first) / self.model.data_size)
        start = first + rows * self.model.data_rank
        return range(start, min(start + rows, end)), rows

    def _score(self, items: Sequence[ScoredRow]) -> Tensor:
        starts = [0, *itertools.accumulate(len(item.targets) for item in items)]
        batches, places = [], list[int]()
        for first in range(0, len(items), self.prompts_at_once):
            batch = items[first : first + self.prompts_at_once]
            own, rows = self._share(first, first + len(batch))
            tokens = torch.zeros(rows, max(len(item.tokens) for item in batch), dtype=torch.int64)
            wanted = list[int]()
            for row, number in enumerate(own):
                tokens[row, : len(items[number].tokens)] = torch.tensor(items[number].tokens)
                wanted += (row * tokens.shape[1] + position for position in items[number].positions)
                places += range(starts[number], starts[number + 1])
            batches.append(Rows(tokens, torch.tensor(wanted, dtype=torch.int64)))

        targets = device.to_device(torch.tensor([target for item in items for target in item.targets]))
        answers = torch.zeros(len(targets), 2, device=targets.device)
        left = device.to_device(torch.tensor(places, dtype=torch.int64))
        for logits in self.model.logits(batches):
            these, left = left[: len(logits)], left[len(logits) :]
            log_probs = logits.float().log_softmax(-1).gather(1, targets[these, None])[:, 0]
            answers[these] = torch.stack([log_probs, (logits.argmax(-1) == targets[these]).float()], 1)
        return self._merge_ranks(answers)

    def _generate(self, prompts: Sequence[tuple[int, list[int]]], sampling: Sampling) -> list[list[int]]:
        """All rows advance together from the shortest prompt's end, so a longer prompt is first read token by token."""
        flags, (own, rows) = sampling.flags, self._share(0, len(prompts))
        texts, lengths = [list(prompt) for _, prompt in prompts], [len(prompt) for _, prompt in prompts]
        draws = {index: torch.Generator().manual_seed(derive_seed(flags.seed, prompts[index][0])) for index in own}
        decode = self.model.decoder(rows, max(lengths) + flags.max_new_tokens)
        running, start, end = set(range(len(prompts))), 0, min(lengths)
        while running:
            tokens = torch.zeros(rows, end - start, dtype=torch.int64)
            for row, index in enumerate(own):
                if index in running:
                    tokens[row] = torch.tensor(texts[index][start:end])
            logits, due = decode(tokens), {index for index in running if len(texts[index]) == end}
            chosen = torch.zeros(len(prompts), dtype=torch.int32)
            for row, index in enumerate(own):
                if logits is not None and self.model.reports and index in due:
                    chosen[index] = next_token(logits[row], texts[index], flags, self.vocab_size, draws[index])
            for index, token in enumerate(self._merge_ranks(device.to_device(chosen)).tolist()):
                if index in due and token not in sampling.ends:
                    texts[index].append(token)
                if index in due and (token in sampling.ends or self._is_over(texts[index][lengths[index] :], sampling)):
                    running.remove(index)
            start, end = end, end + 1
        return [text[length:] for text, length in zip(texts, lengths, strict=True)]

    def _is_over(self, new: list[int], sampling: Sampling) -> bool:
        return len(new) >= sampling.flags.max_new_tokens or any(map(self.decode(new).__contains__, sampling.until))


def _broadcast(value: Any) -> Any:
    return ranks.compute_on_first("share the requests", lambda: value)
