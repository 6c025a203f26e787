"""Tokenizes batches of records, in this process or in a pool of others."""

import collections
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from megatron_npu.core.datasets.indexed_dataset import DType
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import DataError, named
from megatron_npu.training.data.preprocessing.records import Record

Batch = TypeVar("Batch")
Encoded = TypeVar("Encoded")


class _Document(NamedTuple):
    ids: np.ndarray
    lengths: list[int]


_EncodedBatch = list[list[_Document]]  # [record][key]


class DocumentEncoder:
    def __init__(self, tokenizer: MegatronTokenizer, append_eod: bool) -> None:
        self._tokenizer, self._vocab_size = tokenizer, tokenizer.vocab_size
        self._eod = tokenizer.eod if append_eod else None
        self._added = list(tokenizer.tokenize(""))  # the start and end tokens that it gives every text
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
        sequences = [ids for text in texts if (ids := list(self._tokenizer.tokenize(text))) not in ([], self._added)]
        if sequences and self._eod is not None:
            if self._added[-1:] == [self._eod]:
                sequences = [ids[:-1] if ids[-1] == self._eod and len(ids) > 1 else ids for ids in sequences]
            if sequences[-1][-1] != self._eod:
                sequences[-1].append(self._eod)
        for ids in sequences:
            if min(ids) < 0 or max(ids) >= self._vocab_size:
                raise DataError(
                    f"the id {min(ids) if min(ids) < 0 else max(ids)} is outside the vocabulary (ids 0 to "
                    f"{self._vocab_size - 1}); correct the record, or raise --vocab-size"
                )
        arrays = [np.array(ids, self.dtype) for ids in sequences or [[]]]
        return _Document(np.concatenate(arrays), [len(ids) for ids in sequences])


_worker_encoder: Callable[[Any], Any]


def _start_worker(encoder_path: Path) -> None:
    global _worker_encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and ends the pool.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_encoder = pickle.loads(encoder_path.read_bytes())


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _encode_in_worker(batch: Any) -> Any:
    return _worker_encoder(batch)


def encode_batches(
    batches: Iterable[Batch], encoder: Callable[[Batch], Encoded], workers: int, scratch: Path
) -> Generator[Encoded, None, None]:
    """Results in order, with only a few batches in flight."""
    if workers == 1:
        yield from map(encoder, batches)
        return
    # Spawned, since the caller may have threads or a device open. The encoder is passed in a private file,
    # because sending it through the start-up pipe would make each worker wait for the previous worker's imports.
    (encoder_path := scratch / "encoder.pickle").write_bytes(pickle.dumps(encoder))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder_path,))
    pending: collections.deque[Future[Encoded]] = collections.deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise DataError(f"a tokenizing process died, perhaps for lack of memory; lower {named('--workers')}") from None
    finally:
        pool.shutdown(cancel_futures=True)
