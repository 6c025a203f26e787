"""Records of uneven length, and a task that trains on rows of them."""

import dataclasses

import torch

from megatron_npu.training.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    answer: int  # the last tokens, which take loss

    @property
    def labels(self):
        """As transformers takes them: not shifted."""
        return self.ids.masked_fill(torch.arange(len(self.ids)) < len(self.ids) - self.answer, -100)


def random_records(sizes, vocabulary, seed=0):
    """`sizes` are pairs of a length and the answer's part of it."""
    generator = torch.Generator().manual_seed(seed)
    return [Record(torch.randint(vocabulary, (length,), generator=generator), answer) for length, answer in sizes]


def sample_of(row):
    labels = torch.cat([record.labels for record in row]).roll(-1)
    return {
        "tokens": torch.cat([record.ids for record in row]),
        "labels": labels,
        "loss_mask": (labels >= 0).long(),
        "position_ids": torch.cat([torch.arange(len(record.ids)) for record in row]),
        "segment_ids": torch.cat([torch.full_like(record.ids, number) for number, record in enumerate(row, 1)]),
    }


class Rows(Task):
    """Each row is a list of records. Training and validation read the same ones. Padding gets the id `filler`."""

    def __init__(self, rows, filler=0):
        self.rows, self.filler, self.is_packed = rows, filler, max(map(len, rows)) > 1

    def datasets(self, sample_counts):
        return [list(map(sample_of, self.rows))] * 2 + [None]

    def collate(self, samples, padding):
        batch = super().collate(samples, padding)
        is_padding = batch["segment_ids"] == 0
        return batch | {name: batch[name].masked_fill(is_padding, self.filler) for name in ("tokens", "labels")}
