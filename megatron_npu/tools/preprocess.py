"""`megatron-npu preprocess`: tokenizes raw corpus files into `.bin` and `.idx` pairs."""

import collections
import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from megatron_npu.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder, get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import DataError, raise_config_problems
from megatron_npu.options import REQUIRED, FlagParser, from_flags, option, value_problems
from megatron_npu.tools.records import Record, find_files, read_records
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer

_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 1024


@dataclass
class PreprocessConfig:
    input: list[str] = option(REQUIRED, "Files or folders of JSON lines, JSON arrays, plain text or parquet.")
    output_prefix: str = option(REQUIRED, "Writes PREFIX_KEY_document.bin and .idx for each key.")
    json_keys: list[str] = option(["text"], "The fields of each record to tokenize.")
    append_eod: bool = option(False, "End each document with the end-of-document token.")
    workers: int = option(1, "Processes that tokenize. The output does not depend on it.", least=1)
    log_interval: int = option(1000, "Records between updates of the progress bar.", least=1)
    handler_name: Literal["GeneralPretrainHandler"] = option(
        "GeneralPretrainHandler", "How a record becomes a document; this one tokenizes its text as it is."
    )

    def __post_init__(self) -> None:
        if isinstance(self.input, str | os.PathLike):
            self.input = [os.fspath(self.input)]
        self.output_prefix = os.fspath(self.output_prefix)
        self.json_keys = list(dict.fromkeys(self.json_keys))
        problems = list(value_problems(self))
        if not os.path.basename(self.output_prefix):
            problems.append(f"--output-prefix {self.output_prefix!r} has no file name; use {self.output_prefix}corpus")
        raise_config_problems(problems)


@dataclass
class Corpus:
    """One pair of files that was written. `prefix` is its --data-path."""

    prefix: str
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0


class _Document(NamedTuple):
    ids: np.ndarray
    lengths: list[int]


_EncodedBatch = list[list[_Document]]  # [record][key]


class _Encoder:
    def __init__(self, tokenizer: MegatronTokenizer, append_eod: bool) -> None:
        self._tokenizer, self._vocab_size = tokenizer, tokenizer.vocab_size
        self._ending = [tokenizer.eod] if append_eod else []
        self.dtype = DType.optimal_dtype(self._vocab_size)

    def __call__(self, batch: Sequence[Record]) -> _EncodedBatch:
        encoded = []
        for record in batch:
            try:
                encoded.append([self._encode(texts) for texts in record.texts])
            except DataError as error:
                raise DataError(f"{record.place}: {error}") from None
        return encoded

    def _encode(self, texts: Sequence[str]) -> _Document:
        sequences = [ids for text in texts if (ids := self._tokenizer.tokenize(text))]
        if sequences:
            sequences[-1] += self._ending
        for ids in sequences:
            if min(ids) < 0 or max(ids) >= self._vocab_size:
                raise DataError(
                    f"the id {min(ids) if min(ids) < 0 else max(ids)} is outside the vocabulary (ids 0 to "
                    f"{self._vocab_size - 1}); correct the record, or raise --vocab-size"
                )
        arrays = [np.array(ids, self.dtype) for ids in sequences or [[]]]
        return _Document(np.concatenate(arrays), [len(ids) for ids in sequences])


_worker_encoder: _Encoder


def _start_worker(encoder_path: Path) -> None:
    global _worker_encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and ends the pool.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_encoder = pickle.loads(encoder_path.read_bytes())


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _encode_in_worker(batch: Sequence[Record]) -> _EncodedBatch:
    return _worker_encoder(batch)


def _encode_batches(
    batches: Iterable[list[Record]], encoder: _Encoder, workers: int, scratch: Path
) -> Generator[_EncodedBatch, None, None]:
    """Results in order, with only a few batches in flight."""
    if workers == 1:
        yield from map(encoder, batches)
        return
    # Spawned, since the caller may have threads or a device open. The tokenizer travels in a private file: in the
    # start-up pipe it would make each worker wait for the imports of the one before.
    (encoder_path := scratch / "encoder.pickle").write_bytes(pickle.dumps(encoder))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder_path,))
    pending: collections.deque[Future[_EncodedBatch]] = collections.deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise DataError("a tokenizing process died, perhaps for lack of memory; use fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _read_batches(files: Sequence[Path], config: PreprocessConfig, bar: tqdm) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = records = finished_bytes = 0

    def show_progress(position: int) -> None:
        nonlocal records
        records += 1
        if records % config.log_interval == 0:
            bar.set_postfix_str(f"{records} records", refresh=False)
            bar.update(finished_bytes + position - bar.n)

    for path in files:
        for record in read_records(path, config.json_keys, show_progress):
            batch.append(record)
            characters += sum(len(text) for texts in record.texts for text in texts)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
                yield batch
                batch, characters = [], 0
        finished_bytes += path.stat().st_size
    yield batch
    bar.set_postfix_str(f"{records} records", refresh=False)
    bar.update(finished_bytes - bar.n)


def preprocess(config: PreprocessConfig, tokenizer: MegatronTokenizer) -> list[Corpus]:
    """Write one pair of files for each key. They appear, or replace earlier ones, only when all are complete."""
    files, encoder = find_files(config.input), _Encoder(tokenizer, config.append_eod)
    corpora = [Corpus(f"{config.output_prefix}_{key}_document") for key in config.json_keys]
    folder = Path(config.output_prefix).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".preprocess-", dir=folder) as scratch:
            drafts = [os.path.join(scratch, str(number)) for number in range(len(corpora))]
            _write_drafts(files, config, encoder, corpora, drafts)
            for draft, corpus in zip(drafts, corpora, strict=True):
                for path_of in (get_bin_path, get_idx_path):
                    os.replace(path_of(draft), path_of(corpus.prefix))
    except OSError as error:
        raise DataError(f"cannot write in {folder}: {error.strerror}; make room, or change --output-prefix") from None
    return corpora


def _write_drafts(
    files: Sequence[Path], config: PreprocessConfig, encoder: _Encoder, corpora: Sequence[Corpus], drafts: Sequence[str]
) -> None:
    with contextlib.ExitStack() as stack:
        builders = [
            stack.enter_context(contextlib.closing(IndexedDatasetBuilder(get_bin_path(draft), encoder.dtype)))
            for draft in drafts
        ]
        total = sum(os.path.getsize(path) for path in files if os.path.exists(path))
        bar = stack.enter_context(tqdm(desc="tokenizing", total=total, unit="B", unit_scale=True, mininterval=1))
        batches = _encode_batches(_read_batches(files, config, bar), encoder, config.workers, Path(drafts[0]).parent)
        for batch in stack.enter_context(contextlib.closing(batches)):
            for documents in batch:
                for builder, corpus, document in zip(builders, corpora, documents, strict=True):
                    builder.add_document(document.ids, document.lengths)
                    corpus.documents += 1
                    corpus.empty_documents += not document.lengths
                    corpus.tokens += len(document.ids)
        for builder, corpus, draft, key in zip(builders, corpora, drafts, config.json_keys, strict=True):
            if not corpus.tokens:
                raise DataError(f"{' '.join(map(str, config.input))} holds no text for {key!r}; check --input")
            builder.finalize(get_idx_path(draft))


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu preprocess", "Tokenize raw corpus files into .bin and .idx pairs.")
    parser.add_options(PreprocessConfig, "input and output")
    parser.add_options(TokenizerConfig, "tokenizer")
    args = parser.parse_flags(argv)
    config, tokenizer = from_flags(PreprocessConfig, args), build_tokenizer(args)
    # Schedulers stop a job with SIGTERM, which by default would leave the drafts behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        corpora = preprocess(config, tokenizer)
    finally:
        signal.signal(signal.SIGTERM, previous)
    for corpus in corpora:
        empty = f" ({corpus.empty_documents} of them empty)" if corpus.empty_documents else ""
        print(f"wrote {corpus.tokens} tokens in {corpus.documents} documents{empty}; use --data-path {corpus.prefix}")
