"""Loads a dataset in micro-batches. On every layout, the position is just the number of consumed samples."""

import argparse
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from megatron_npu.core import device, parallel_state
from megatron_npu.core.runtime import job, phases, watchdog
from megatron_npu.errors import UserError
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.global_vars import get_tokenizer
from megatron_npu.training.metrics.work import count_batch

Collate = Callable[[list[Any]], Any]


def samples_needed(args: argparse.Namespace) -> list[int]:
    """The number of samples that training, validation and test each need."""
    validations = (args.train_iters // args.eval_interval if args.eval_interval else 0) + 1
    held_out = [count * args.global_batch_size for count in (validations * args.eval_iters, args.eval_iters)]
    return [0 if args.skip_train else args.train_samples or args.train_iters * args.global_batch_size, *held_out]


class _MicroBatches(Dataset):
    def __init__(self, samples: Samples, size: int, collate: Collate) -> None:
        self.samples, self.size, self.collate = samples, size, collate

    def __getitem__(self, first: int) -> Any:
        try:
            return self.collate([self.samples[index] for index in range(first, first + self.size)])
        except UserError as error:  # returned, since a worker would bury a raised one in a traceback
            return error


def _ignore_launcher_sigterm(worker_id: int) -> None:
    """Make a loader's worker ignore SIGTERM, unless it comes from the worker's own rank.

    Launchers send SIGTERM to the workers too. If they died, the step before the final save would fail.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    rank = getattr(multiprocessing.parent_process(), "pid", None)

    def listen() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


def micro_batches(
    samples: Samples, consumed: int, args: argparse.Namespace, collate: Collate | None = None
) -> Iterator[Any]:
    """This rank's micro-batches from sample `consumed` on.

    Consecutive samples form a micro-batch, and ranks take turns, so every layout sees the same micro-batches.
    """
    data, size = parallel_state.get_group("dp"), args.micro_batch_size
    loader = DataLoader(
        _MicroBatches(samples, size, collate or default_collate),
        batch_size=None,
        sampler=itertools.count(consumed + data.rank * size, data.size * size),
        num_workers=2 * device.is_accelerator() if args.num_workers is None else args.num_workers,
        worker_init_fn=_ignore_launcher_sigterm if args.save or args.exit_signal_handler else None,
        pin_memory=device.is_accelerator(),
        generator=torch.Generator(),  # or it would draw from the default one, and a resumed run would differ
    )
    with phases.phase("data"):
        batches, seconds = iter(loader), job.timeout_seconds()
    eod = get_tokenizer().eod if phases.is_recording() and args.reset_attention_mask else None
    while True:
        with watchdog.reading_data(seconds), phases.phase("data"):
            batch = next(batches)
        if isinstance(batch, UserError):
            raise batch
        count_batch(batch, eod)
        yield batch


class TokenCount:
    """Counts the tokens of a task's micro-batches, without their padding."""

    def __init__(self) -> None:
        self._own = 0

    def add(self, batch: Any) -> Any:
        self._own += int(batch["segment_ids"].count_nonzero())
        return batch

    def take(self) -> int:
        """This rank's count since the last call."""
        own, self._own = self._own, 0
        return own
