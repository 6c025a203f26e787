"""Writes the indexed datasets (`.bin` and `.idx` files) of a raw corpus."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from tqdm import tqdm

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder, get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError, named, raise_config_problems
from megatron_npu.options import REQUIRED, option, value_problems
from megatron_npu.paths import as_file_name
from megatron_npu.training.data.preprocessing.encoding import DocumentEncoder, Encoded, encode_batches
from megatron_npu.training.data.preprocessing.files import find_files
from megatron_npu.training.data.preprocessing.records import Record, read_records

_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 1024

Handler = Literal[
    "GeneralPretrainHandler",
    "AlpacaStyleInstructionHandler",
    "SharegptStyleInstructionHandler",
    "OpenAIInstructionHandler",
    "AlpacaStylePairwiseHandler",
    "SharegptStylePairwiseHandler",
]
TEXT_HANDLER = "GeneralPretrainHandler"
Item = TypeVar("Item")
# Takes a file and a callback for the number of bytes read. Yields each record with its size in characters.
Reader = Callable[[Path, Callable[[int], None]], Iterable[tuple[Item, int]]]


@dataclass
class PreprocessConfig:
    input: list[str] = option(
        REQUIRED, "Files, folders or patterns of JSON, plain text, CSV, parquet or arrow.", path=True
    )
    output_prefix: str = option(REQUIRED, "Writes PREFIX_KEY_document.bin and .idx for each key.", path=True)
    json_keys: list[str] = option(["text"], "The fields of each record to tokenize.")
    append_eod: bool = option(False, "End each document with the end-of-document token.")
    workers: int = option(1, "Processes that tokenize. The output does not depend on it.", least=1)
    log_interval: int = option(1000, "Records between updates of the progress bar.", least=1)
    handler_name: Handler = option(
        TEXT_HANDLER, "What a record is: text to tokenize as it is, or for fine-tuning a prompt, a chat or a pair."
    )
    may_repeat: bool = False
    """Whether a name that `input` has twice is read twice, as in a blend."""

    def __post_init__(self) -> None:
        if isinstance(self.input, str | os.PathLike):
            self.input = [os.fspath(self.input)]
        self.output_prefix = os.fspath(self.output_prefix)
        self.json_keys = list(dict.fromkeys(self.json_keys))
        problems = list(value_problems(self))
        if not os.path.basename(self.output_prefix):
            problems.append(
                f"{named('--output-prefix')} {self.output_prefix!r} has no file name; use {self.output_prefix}corpus"
            )
        if len(set(map(self.prefix_of, self.json_keys))) < len(self.json_keys):
            problems.append(
                f"two of {named('--json-keys')} {self.json_keys} would share a file's name; give them one at a time"
            )
        raise_config_problems(problems)

    def files(self) -> list[Path]:
        return find_files(self.input, self.json_keys, self.may_repeat)

    def prefix_of(self, key: str) -> str:
        return f"{self.output_prefix}_{as_file_name(key)}_document"


@dataclass
class Corpus:
    """An indexed dataset that was written. `prefix` is its --data-path."""

    prefix: str
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0


def _read_batches(
    files: Sequence[Path], read: Reader[Item], config: PreprocessConfig, bar: tqdm
) -> Iterator[list[Item]]:
    batch: list[Item] = []
    characters = records = finished_bytes = 0

    def show_progress(position: int) -> None:
        nonlocal records
        records += 1
        if records % config.log_interval == 0:
            bar.set_postfix_str(f"{records} records", refresh=False)
            bar.update(finished_bytes + position - bar.n)

    for path in files:
        for record, size in read(path, show_progress):
            batch.append(record)
            characters += size
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
                yield batch
                batch, characters = [], 0
        finished_bytes += path.stat().st_size
    yield batch
    bar.set_postfix_str(f"{records} records", refresh=False)
    bar.update(finished_bytes - bar.n)


def encoded_batches(
    files: Sequence[Path],
    read: Reader[Item],
    encode: Callable[[list[Item]], Encoded],
    config: PreprocessConfig,
    scratch: Path,
    stop: threading.Event | None,
) -> Generator[Encoded, None, None]:
    """Yields the encoded batches in order, and shows a progress bar. Closing the generator ends the workers."""
    total = sum(os.path.getsize(path) for path in files if os.path.exists(path))
    with tqdm(desc="tokenizing", total=total, unit="B", unit_scale=True, mininterval=1) as bar:
        batches = encode_batches(_read_batches(files, read, config, bar), encode, config.workers, scratch)
        with contextlib.closing(batches):
            for batch in batches:
                if stop and stop.is_set():
                    raise DataError("tokenizing was stopped; start it again")
                yield batch


def preprocess(
    config: PreprocessConfig, tokenizer: MegatronTokenizer, stop: threading.Event | None = None
) -> list[Corpus]:
    """Write an indexed dataset for each key. Another thread may set `stop` to cancel the work."""
    if config.handler_name != TEXT_HANDLER:
        raise ConfigError(
            f"--handler-name {config.handler_name} reads records for fine-tuning, and this is pre-training; "
            f"add --stage sft or dpo, or use {TEXT_HANDLER}"
        )
    files, encoder = config.files(), DocumentEncoder(tokenizer, config.append_eod)
    corpora = [Corpus(config.prefix_of(key)) for key in config.json_keys]
    with publishing(corpora) as drafts:
        _write_drafts(files, config, encoder, corpora, drafts, stop)
    return corpora


@contextlib.contextmanager
def publishing(corpora: Sequence[Corpus]) -> Iterator[list[str]]:
    """Yields a temporary prefix (a draft) for each corpus. The drafts are renamed into place once all are complete."""
    folder = Path(corpora[0].prefix).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".preprocess-", dir=folder) as scratch:
            drafts = [os.path.join(scratch, str(number)) for number in range(len(corpora))]
            yield drafts
            for draft, corpus in zip(drafts, corpora, strict=True):
                for path_of in (get_bin_path, get_idx_path):
                    os.replace(path_of(draft), path_of(corpus.prefix))
    except OSError as error:
        raise DataError(
            f"cannot write in {folder}: {error.strerror}; make room, or change {named('--output-prefix')}"
        ) from None


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Schedulers stop a job with SIGTERM, which by default would leave the drafts behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _write_drafts(
    files: Sequence[Path],
    config: PreprocessConfig,
    encoder: DocumentEncoder,
    corpora: Sequence[Corpus],
    drafts: Sequence[str],
    stop: threading.Event | None,
) -> None:
    def read(path: Path, on_progress: Callable[[int], None]) -> Iterator[tuple[Record, int]]:
        for record in read_records(path, config.json_keys, on_progress):
            yield record, sum(len(text) for texts in record.texts for text in texts)

    with contextlib.ExitStack() as stack:
        builders = [
            stack.enter_context(contextlib.closing(IndexedDatasetBuilder(get_bin_path(draft), encoder.dtype)))
            for draft in drafts
        ]
        batches = encoded_batches(files, read, encoder, config, Path(drafts[0]).parent, stop)
        for batch in stack.enter_context(contextlib.closing(batches)):
            for documents in batch:
                for builder, corpus, document in zip(builders, corpora, documents, strict=True):
                    builder.add_document(document.ids, document.lengths)
                    corpus.documents += 1
                    corpus.empty_documents += not document.lengths
                    corpus.tokens += len(document.ids)
        for builder, corpus, draft, key in zip(builders, corpora, drafts, config.json_keys, strict=True):
            if not corpus.tokens:
                raise DataError(f"{' '.join(map(str, config.input)):.300} holds no text for {key!r}; check the input")
            builder.finalize(get_idx_path(draft))
