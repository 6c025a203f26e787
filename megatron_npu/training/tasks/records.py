"""The task of `--stage sft`: the answers of the records that the flags name."""

import argparse
from collections.abc import Sequence
from typing import Any

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.training.data.tuning.datasets import record_datasets
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.tasks.task import Task


class RecordTask(Task):
    """With `pairs`, the samples are pairs, for a subclass that has a loss on them."""

    def __init__(self, args: argparse.Namespace, tokenizer: MegatronTokenizer | None, pairs: bool = False) -> None:
        self.args, self.tokenizer, self.pairs = our_view(args), tokenizer, pairs

    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        return record_datasets(self.args, self.tokenizer, sample_counts, self.pairs)
