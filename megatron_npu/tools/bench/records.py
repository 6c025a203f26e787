"""The records of `bench tune`, and the batches that the sides make of them."""

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_npu.tools.bench.workloads import Workload
from megatron_npu.training.data.chats.chat import Example
from megatron_npu.training.data.tuning.packing import Packer
from megatron_npu.training.data.tuning.rows import NO_LABEL, Row

# The lengths of a prompt and of an answer are log-normal. Their medians are these shares of the sequence length.
_MEDIANS, _SIGMA = (1 / 16, 1 / 4), 0.8


def draw_record(work: Workload, random: np.random.RandomState) -> Example:
    """Uniformly random tokens, of which the answer's take loss. It is cut to fit a packed row."""
    prompt, answer = (math.ceil(work.length * median * random.lognormal(sigma=_SIGMA)) for median in _MEDIANS)
    prompt = min(prompt, work.length // 2)
    length = min(prompt + answer, work.length - 1)
    return Example(random.randint(work.vocabulary, size=length), np.arange(length) >= prompt)


def packed_rows(work: Workload, records: Sequence[Example]) -> list[Row]:
    """The records packed into rows, as --neat-pack does it."""
    packer = Packer(io.BytesIO())
    for record in records:
        packer.add(record)
    return [Row.of(row) for row in packer.rows(work.length - 1)]


def step_records(work: Workload) -> list[Example]:
    """The records that fill one step. All steps use the same ones, or the fastest round would just be the lightest."""
    random, records = np.random.RandomState(0), list[Example]()
    while len(packed_rows(work, records)) <= work.micro_batches * work.micro_batch:
        records.append(draw_record(work, random))
    return records[:-1]


def count_targets(records: Sequence[Example]) -> int:
    return sum(int(record.is_target.sum()) for record in records)


def _padded(columns: Sequence[np.ndarray], value: int) -> Tensor:
    return pad_sequence([torch.from_numpy(each).long() for each in columns], batch_first=True, padding_value=value)


def transformers_batches(work: Workload, size: int | None) -> list[dict[str, Tensor]]:
    """One step, in batches of `size` records that are padded to their longest. With no size, in our packed rows.

    Padding is on the right, where causal attention hides it, so the peer is spared an attention mask.
    """
    records, batches = step_records(work), []
    rows, count = (
        ([Row.of([each]) for each in records], size) if size else (packed_rows(work, records), work.micro_batch)
    )
    for group in (rows[first : first + count] for first in range(0, len(rows), count)):
        batch = {
            "input_ids": _padded([row.ids for row in group], 0),
            "labels": _padded([row.labels for row in group], NO_LABEL),
        }
        if not size:  # transformers keeps records apart where the positions restart
            batch["position_ids"] = pad_sequence([row.sample()["position_ids"] for row in group], batch_first=True)
        batches.append(batch)
    return batches
