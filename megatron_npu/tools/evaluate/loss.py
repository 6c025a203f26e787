"""The loss of a model on held-out data, on the samples of `--eval-fixed-samples`."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer, NullTokenizer
from megatron_npu.core.datasets.utils import get_blend_from_list
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, DataError, UserError
from megatron_npu.limits import SAMPLES
from megatron_npu.tools.evaluate.flags import DOCUMENT_RULES
from megatron_npu.tools.evaluate.loading import load_model
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training import gpt
from megatron_npu.training.data.batches import Batch, Padding, Sample
from megatron_npu.training.data.preprocessing.start_up import is_raw
from megatron_npu.training.evaluation import perplexity, samples_per_corpus, score_corpora
from megatron_npu.training.tasks.records import RecordTask
from megatron_npu.training.tasks.task import Task

_TOKENS_IN_MICRO_BATCH, _MOST_ROWS = 4096, 16  # by default
_MOCK_SAMPLES = 128  # by default, since mock data never ends


class PlainText(Task):
    """The validation data of `pretrain`."""

    def __init__(self, args: argparse.Namespace, tokenizer: MegatronTokenizer) -> None:
        self.args, self.tokenizer, self.is_packed = args, tokenizer, args.reset_attention_mask

    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        # One sample is enough to ask for: each corpus is then read anew, whole and in its fixed order.
        return None, gpt.datasets_provider([0, 1, 0])[1], None

    def collate(self, samples: Sequence[Sample], padding: Padding) -> Batch:
        if self.is_packed:
            ends = (F.pad(row["tokens"][:-1] == self.tokenizer.eod, (1, 0)) for row in samples)
            samples = [{**row, "segment_ids": 1 + end.cumsum(0)} for row, end in zip(samples, ends, strict=True)]
        return super().collate(samples, padding)


def task_of(args: argparse.Namespace, tokenizer: MegatronTokenizer) -> Task:
    """The data and the loss that are scored, in both engines."""
    return RecordTask(args, tokenizer) if args.stage else PlainText(args, tokenizer)


def _tokenizer(source: Source) -> MegatronTokenizer:
    """The model's tokenizer, or a NullTokenizer if it has none and the data is indexed."""
    args = source.request.args
    try:
        return source.tokenizer()
    except UserError:
        paths = (get_blend_from_list(args.data_path) or [[]])[0]
        is_needed = any(map(is_raw, paths)) or any(getattr(args, name) for name in DOCUMENT_RULES)
        if is_needed or source.is_tokenizer_given or not args.padded_vocab_size:
            raise
    source.request.notes.append("no tokenizer was found, and indexed data needs none")
    return NullTokenizer(args.padded_vocab_size - 1)


def _most_samples(source: Source) -> int:
    request, args = source.request, source.request.args
    if "eval_iters" not in request.given:
        return int(request.flags.limit or (_MOCK_SAMPLES if args.mock_data else SAMPLES.most))
    if not (batch := args.global_batch_size or source.stored.get("global_batch_size")):
        raise ConfigError("--eval-iters counts global batches; give --global-batch-size too, or use --limit")
    return args.eval_iters * batch


def _figures(losses: dict[str, float]) -> dict[str, float]:
    return {**losses, "lm loss ppl": perplexity(losses["lm loss"])}


def _line(name: str, figures: dict[str, Any]) -> str:
    loss, ppl, count = (figures[key] for key in ("lm loss", "lm loss ppl", "samples"))
    return f"{name} | lm loss: {loss:.6E} | lm loss ppl: {ppl:.6E} | samples: {count} |"


def score_data(source: Source) -> tuple[str, dict[str, Any]]:
    """The results as lines, and for JSON. All ranks must call it."""
    args, most = source.request.args, _most_samples(source)
    args.data_path, args.valid_data_path = args.data_path or args.valid_data_path, None
    args.split = "0,1,0" if args.split is None else args.split
    args.micro_batch_size = args.micro_batch_size or min(max(_TOKENS_IN_MICRO_BATCH // args.seq_length, 1), _MOST_ROWS)
    with fail_together():
        tokenizer = _tokenizer(source)
    engine = load_model(source, tokenizer, task_of(args, tokenizer)).engine
    if (samples := engine.datasets.get("valid")) is None:
        raise DataError(
            f"there is no validation data under --split {args.split}; raise its second share, or drop it to score all "
            "of --data-path"
        )
    scores = ranks.gather_on_all(score_corpora(engine, samples, most))[-1]  # only the last stage has them
    if not math.isfinite(loss := scores.losses["lm loss"]):
        raise DataError(f"the loss of {source.folder} is {loss}; use an earlier checkpoint, or try --fp32")

    counts, total = samples_per_corpus(samples, most), sum(corpus.weight for corpus in samples.corpora)
    corpora = {
        name: {**_figures(scores.by_corpus[name]), "samples": count, "weight": float(weight / total)}
        for (name, _, weight), count in zip(samples.corpora, counts, strict=True)
    }
    whole = {**_figures(scores.losses), "samples": sum(figures["samples"] for figures in corpora.values())}
    lines = [*(_line(name, figures) for name, figures in corpora.items()), _line("all data", whole)]
    return "\n".join(lines), {**whole, "seq length": args.seq_length, "corpora": corpora}
