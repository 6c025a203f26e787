"""The task of an `fsdp2` file: fine-tuning on records, or with stage pt, training on plain text."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron_npu.core.datasets.indexed_dataset import IndexedDataset
from megatron_npu.core.datasets.utils import Blend
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.data.chats.chat import Example
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.schema import Schema
from megatron_npu.training.data.examples import Encoder
from megatron_npu.training.data.file_source import FileSource
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig
from megatron_npu.training.data.preprocessing.start_up import indexed_prefixes
from megatron_npu.training.data.record_samples import (
    PairSamples,
    RecordSamples,
    Rows,
    is_legacy_position,
    pack,
    tokenize_records,
)
from megatron_npu.training.data.stream_samples import StreamSamples
from megatron_npu.training.data.tally import shown_rows
from megatron_npu.training.data.tuning.rows import Row
from megatron_npu.training.flags.fsdp2 import DataSettings, Settings
from megatron_npu.training.tasks.task import Task
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.utils import print_rank_0


def _kept(data: DataSettings, count: int) -> int:
    return min(round(parse_and_normalize_split(data.split)[0] * count), data.max_samples or count)


def _share(start: float, end: float, count: int) -> range:
    return range(round(start * count), round(end * count))


class FileTask(Task):
    """Next-token training on the data that the keys name. `batch` is the global batch size.

    With `pairs`, the datasets are `PairSamples`, for a subclass that has a loss on pairs.
    """

    resumed_position: dict[str, Any] | None = None  # the checkpoint's data position, if the run resumes

    def __init__(
        self,
        settings: Settings,
        source: FileSource,
        tokenizer: HuggingFaceTokenizer | None,
        model_config: Any,
        batch: int,
        pairs: bool = False,
    ) -> None:
        self.data, self.training, self.source, self.tokenizer = settings.data, settings.training, source, tokenizer
        self.vocabulary, self.batch = model_config.vocab_size, batch
        self.is_packed = bool(self.data.packing) and not source.is_joined
        self.pairs, self._samples = pairs, PairSamples if pairs else RecordSamples
        if pairs and (source.is_joined or self.is_packed):
            raise ConfigError("pairs are read from raw records, one to a sample; give those, and no data.packing")
        self.chat_format: ChatFormat | None = None  # what an export must carry
        if tokenizer is not None and source.files and self.training.stage != "pt":
            with fail_together():
                self.chat_format = ChatFormat.choose(tokenizer.tokenizer, self.data.template)

    def datasets(self, sample_counts: Sequence[int | None]) -> list[Any]:
        """All ranks must call it. The held-out shares are read only if they are asked for."""
        shares = parse_and_normalize_split(self.data.split)
        held_out = [count != 0 and share > 0 for count, share in zip(sample_counts, shares, strict=True)][1:]
        if not self.source.is_joined:
            edges = list(itertools.accumulate(shares))
            parts = [functools.partial(_share, *pair) for pair in itertools.pairwise(edges)]
            legacy = self._legacy_samples()
            datasets: list[Any] = [self._record_samples() if legacy is None else legacy]
            for part, is_read, split in zip(parts, held_out, ("validation", "test"), strict=True):
                rows = self._rows(part, f"the {split} share of data.dataset", legacy is not None) if is_read else None
                datasets.append(self._samples(rows, len(rows), None) if rows else None)
            self._show(datasets[0].rows[0])
            return datasets
        prefixes, weights = self.source.blend or (self._tokenized(), None)
        if weights and self.training.max_steps < 0 and not self.training.train_samples:
            raise ConfigError(
                "a weighted blend in data.dataset has no epochs; set training.max_steps or training.train_samples"
            )
        config = self._stream_config((prefixes, weights), self._training_split(prefixes))
        rest: list[Any] = [None, None]
        if any(held_out):  # each corpus's whole share, whatever its weight
            whole = self._stream_config((prefixes, None), self.data.split)
            rest = BlendedMegatronDatasetBuilder(GPTDataset, [0, None, None], lambda: True, whole).build()[1:]
        return [StreamSamples(config, is_shuffled=not self.training.disable_shuffling), *rest]

    def _rows(self, chosen: Callable[[int], range], name: str, is_legacy: bool = False) -> Rows:
        """With `is_legacy`, the rows that release 0.1.0 made."""
        assert self.tokenizer is not None
        is_text, length = self.training.stage == "pt", self.data.cutoff_len
        schema = Schema(self.source.columns, pairs=self.pairs, text_only=is_text, is_legacy=is_legacy)
        encoder = Encoder(self.tokenizer.tokenizer, self.chat_format, schema)
        examples, tally = tokenize_records(self.source.files, chosen, encoder, length, self.vocabulary)
        for line in tally.lines(name):
            print_rank_0(line)
        if self.pairs:
            return [examples[first : first + 2] for first in range(0, len(examples), 2)]
        return pack(examples, length) if self.data.packing else [[example] for example in examples]

    def _show(self, examples: list[Example]) -> None:
        assert self.tokenizer is not None
        rows = [Row.of([example]) for example in examples[: 2 if self.pairs else 1]]
        for line in [
            *(self.chat_format.notices if self.chat_format else ()),
            *shown_rows(rows, self.tokenizer.detokenize),
        ]:
            print_rank_0(line)

    def _legacy_samples(self) -> RecordSamples | None:
        """The samples of a run that release 0.1.0 started, if its data is unchanged. They decide the run's length."""
        if (position := self.resumed_position) and is_legacy_position(position):
            with contextlib.suppress(DataError):  # on all ranks alike
                if (samples := self._record_samples(is_legacy=True)).has(position):
                    print_rank_0("the run keeps the examples that release 0.1.0 made for it; a new run may get others")
                    return samples
        return None

    def _record_samples(self, is_legacy: bool = False) -> RecordSamples:
        rows = self._rows(lambda count: range(_kept(self.data, count)), "data.dataset", is_legacy)
        training = self.training
        if not (per_epoch := len(rows) - (len(rows) % self.batch if training.dataloader_drop_last else 0)):
            raise DataError(
                f"{len(rows)} samples do not fill a batch of {self.batch}; unset training.dataloader_drop_last"
            )
        return self._samples(rows, per_epoch, None if training.disable_shuffling else training.seed, is_legacy)

    def _tokenized(self) -> list[str]:
        assert self.tokenizer is not None
        config = PreprocessConfig(
            input=list(map(str, self.source.files)),
            output_prefix=os.path.join(self.training.output_dir, "cache", "text"),
            json_keys=[self.source.columns.get("text", "text")],
            append_eod=True,
            workers=self.data.preprocessing_num_workers or 1,
            may_repeat=True,
        )
        return indexed_prefixes([config], self.tokenizer)

    def _training_split(self, prefixes: list[str]) -> str:
        if not self.data.max_samples:
            return self.data.split
        if len(prefixes) > 1:
            raise ConfigError("data.max_samples cannot shorten a blend; remove it, and use training.max_steps")
        with fail_together():
            count = len(IndexedDataset(prefixes[0]))
        return f"{_kept(self.data, count)},{count - _kept(self.data, count)}"

    def _stream_config(self, blend: Blend, split: str) -> GPTDatasetConfig:
        return GPTDatasetConfig(
            random_seed=self.training.seed,
            sequence_length=self.data.cutoff_len,
            blend=blend,
            split=split,
            path_to_cache=os.path.join(self.training.output_dir, "cache"),
            vocab_size=self.vocabulary,
            create_attention_mask=False,
        )
