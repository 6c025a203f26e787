"""Writes the `_packed_` files of raw records or pairs."""

import contextlib
import dataclasses
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder, get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.options import option
from megatron_npu.training.data.chats.chat import BrokenRecord, Example
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.named import NamedTemplate
from megatron_npu.training.data.chats.schema import HANDLERS, Schema, gives_pairs
from megatron_npu.training.data.examples import NO_LOSS, Encoder
from megatron_npu.training.data.preprocessing.corpus import Corpus, PreprocessConfig, encoded_batches, publishing
from megatron_npu.training.data.preprocessing.files import find_files
from megatron_npu.training.data.preprocessing.records import Placed, read_values
from megatron_npu.training.data.tally import Tally
from megatron_npu.training.data.tuning.cuts import kept_places
from megatron_npu.training.data.tuning.packing import Packer
from megatron_npu.training.data.tuning.rows import NO_LABEL, Row, packed_prefixes
from megatron_npu.training.flags.records import RecordFormatFlags
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

Sides = list[Example]  # one example, or those of a pair; none for a record that was too long


@dataclasses.dataclass
class RecordsConfig(RecordFormatFlags, PreprocessConfig):
    """Under the default `handler_name`, each record's own keys say what it is."""

    seq_length: int | None = option(None, "Cut or drop longer records, and pack to this length.", least=2)
    pairs: bool = False
    reset_attention_mask: bool = False
    """Number the records of a row under plain `pack` too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.handler_name in HANDLERS and gives_pairs(self.handler_name) != self.pairs:
            fitting = [name for name in HANDLERS if gives_pairs(name) == self.pairs]
            raise ConfigError(
                f"--handler-name {self.handler_name} does not read {'pairs' if self.pairs else 'single records'}, "
                f"which this run needs; use one of {', '.join(fitting)}"
            )
        if self.packs and self.pairs:
            raise ConfigError("pairs cannot be packed; drop --pack and --neat-pack")
        if self.packs and self.seq_length is None:
            raise ConfigError("--pack and --neat-pack need --seq-length; give the one that training will use")
        self.schema()

    @property
    def packs(self) -> bool:
        return self.pack or self.neat_pack

    def schema(self) -> Schema:
        return Schema.from_flags(
            self.handler_name if self.handler_name in HANDLERS else None, self.map_keys, self.pairs
        )

    def files(self) -> list[Path]:
        return find_files(self.input, list(itertools.chain(*self.schema().keys.values())), self.may_repeat)

    def chat_format(self, tokenizer: MegatronTokenizer | None) -> ChatFormat:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise ConfigError(
                "raw records need a Hugging Face tokenizer; give --tokenizer-type PretrainedFromHF and "
                "--tokenizer-name-or-path"
            )
        chosen = ChatFormat.choose(tokenizer.tokenizer, self.prompt_type, self.enable_thinking)
        if chosen.template is None and self.prompt_type is None:
            raise ConfigError(
                "the tokenizer has no chat template; give --prompt-type a name such as qwen3, a .jinja file, or "
                "`empty` to put each response directly after its prompt"
            )
        return chosen


class _BatchEncoder:
    def __init__(self, config: RecordsConfig, chat_format: ChatFormat) -> None:
        self._config, self._encoder = config, Encoder(chat_format.tokenizer, chat_format, config.schema())
        template = chat_format.template
        is_named = isinstance(template, NamedTemplate)
        cuts = template.layout.cuts if isinstance(template, NamedTemplate) else not config.pack
        self._cuts = not config.pairs and (cuts or config.neat_pack)
        # MindSpeed-LLM's files, with which those of a named template must agree, stay one token below the length.
        self._room = config.seq_length and config.seq_length - (is_named or config.packs or config.pairs)

    def __call__(self, batch: Sequence[Placed]) -> tuple[list[Sides], Tally]:
        tally, results = Tally(records=len(batch)), []
        for place, record in batch:
            try:
                examples = self._encoder.examples(place, record, tally)
            except BrokenRecord as error:
                tally.skip("as malformed", str(error))
                continue
            for sides in [examples] if self._config.pairs else [[each] for each in examples]:
                if all(side.is_target.any() for side in sides):
                    results.append(self._fitted(sides, place, tally))
                else:
                    tally.skip(NO_LOSS, place)
        return results, tally

    def _fitted(self, sides: Sides, place: str, tally: Tally) -> Sides:
        config = self._config
        if config.append_eod:
            sides = [side.ended_with(self._encoder.format.eos) for side in sides]
        if not self._room or all(len(side.ids) <= self._room for side in sides):
            return sides
        if self._cuts:
            cut = sides[0].keeping(kept_places([sides[0].is_target], self._room, config.cut_max_seqlen)[0])
            if cut.is_target.any():
                tally.cut += 1
                return [cut]
        tally.skip(f"as too long for --seq-length {config.seq_length}", place)
        return []


def _padded_rows(packer: Packer, config: RecordsConfig, pad: int) -> Iterator[list[np.ndarray]]:
    assert config.seq_length is not None
    is_numbered = config.neat_pack or config.reset_attention_mask
    for examples in packer.rows(config.seq_length - 1):
        row = Row.of(examples, is_numbered)
        columns = (row.ids, pad), (row.segments, int(not is_numbered)), (row.labels, NO_LABEL)
        yield [np.append(column, np.full(config.seq_length - len(column), filler)) for column, filler in columns]


def _columns(sides: Sides) -> list[np.ndarray]:
    rows = [Row.of([side]) for side in sides]
    if len(rows) == 1:
        return [rows[0].ids, rows[0].segments, rows[0].labels]
    return [column for row in rows for column in (row.ids, row.labels)]


def write_records(
    config: RecordsConfig, chat_format: ChatFormat, stop: threading.Event | None = None
) -> tuple[Corpus, Tally]:
    """Returns the prefix with its counts of rows and tokens, and the tally. Another thread may cancel with `stop`."""
    written, tally, files = Corpus(config.output_prefix), Tally(), config.files()

    def read(path: Path, on_progress: Callable[[int], None]) -> Iterable[tuple[Placed, int]]:
        return ((each, len(str(each[1]))) for each in read_values(path, None, on_progress, drops_nulls=True))

    def write(columns: Sequence[np.ndarray]) -> None:
        for builder, column in zip(builders, columns or [np.empty(0, np.int32)] * len(builders), strict=True):
            builder.add_document(column, [len(column)] if columns else [])
        written.documents += bool(columns)

    corpora = list(map(Corpus, packed_prefixes(config.output_prefix, config.pairs)))
    with publishing(corpora) as drafts, contextlib.ExitStack() as stack:
        scratch = Path(drafts[0]).parent
        builders = [
            stack.enter_context(contextlib.closing(IndexedDatasetBuilder(get_bin_path(draft), np.int32)))
            for draft in drafts
        ]
        packer = Packer(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))
        batches = encoded_batches(files, read, _BatchEncoder(config, chat_format), config, scratch, stop)
        for results, counts in stack.enter_context(contextlib.closing(batches)):
            tally.add(counts)
            for sides in results:
                written.tokens += sum(len(side.ids) for side in sides)
                if not config.packs:
                    write(_columns(sides))
                elif sides:
                    packer.add(sides[0])
        if config.packs:
            pad = chat_format.tokenizer.pad_token_id
            for columns in _padded_rows(packer, config, chat_format.eos if pad is None else pad):
                if stop and stop.is_set():
                    raise DataError("packing was stopped; start it again")
                write(columns)
        if not written.documents:
            reasons = "; ".join(tally.reasons()) or "check the input"
            raise DataError(f"{' '.join(config.input):.300} holds no record to train on: {reasons}")
        for builder, draft in zip(builders, drafts, strict=True):
            builder.finalize(get_idx_path(draft))
    return written, tally
