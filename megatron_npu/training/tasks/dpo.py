"""Direct preference optimization: a loss on pairs, against a reference whose log-probabilities are stored."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.options import from_flags
from megatron_npu.training.data.batches import Padding, Sample, pad_rows
from megatron_npu.training.flags.stage import DpoFlags
from megatron_npu.training.tasks.file_task import FileTask
from megatron_npu.training.tasks.pair_scores import SIDES, PairScores
from megatron_npu.training.tasks.records import RecordTask
from megatron_npu.training.tasks.task import Batch, Task


def pair_rows(pairs: Sequence[Sample], padding: Padding) -> Batch:
    """Each pair is its chosen row and then its rejected one."""
    return pad_rows([pair[side] for pair in pairs for side in SIDES], padding)


def answer_log_probs(loss_mask: Tensor, log_probs: Tensor) -> Tensor:
    """The sum over each answer, [pairs, 2]."""
    return log_probs.float().masked_fill(loss_mask == 0, 0).sum(1).view(-1, 2)


def _answer_lengths(batch: Batch) -> Tensor:
    return (batch["loss_mask"] != 0).sum(1).view(-1, 2)


def pair_losses(margins: Tensor, flags: DpoFlags) -> Tensor:
    beta, smoothing = flags.dpo_beta, flags.dpo_label_smoothing
    if flags.dpo_loss_type == "ipo":
        return (margins - 1 / (2 * beta)).square()
    if flags.dpo_loss_type == "hinge":
        return F.relu(1 - beta * margins)
    return -(1 - smoothing) * F.logsigmoid(beta * margins) - smoothing * F.logsigmoid(-beta * margins)


class PreferenceTask(Task):
    """A sample is a dict of two rows, `chosen` and `rejected`. The engine fills `reference` before the first step."""

    rows_per_sample = 2

    def __init__(self, flags: DpoFlags) -> None:
        self.flags, self.reference = flags, PairScores()

    def describe(self) -> str:
        return f"DPO, with the {self.flags.dpo_loss_type} loss and beta {self.flags.dpo_beta:g}"

    def collate(self, samples: Sequence[Sample], padding: Padding) -> Batch:
        batch = pair_rows(samples, padding)
        mtp_mask = batch["loss_mask"].clone()
        mtp_mask[1::2] = 0  # MTP must not learn to predict rejected answers
        return batch | {"mtp_mask": mtp_mask, "reference": self.reference.of(samples)}

    def count(self, batch: Batch) -> Tensor:
        """A pair without a target, such as one that fills a last batch, does not count."""
        return _answer_lengths(batch).sum(1).count_nonzero()

    def loss(self, batch: Batch, log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        flags, own, lengths = self.flags, answer_log_probs(batch["loss_mask"], log_probs), _answer_lengths(batch)
        is_real, lengths = lengths.sum(1) > 0, lengths.clamp(min=1)
        ratios = own - batch["reference"]
        if flags.dpo_loss_type == "ipo":
            ratios = ratios / lengths
        margins = ratios[:, 0] - ratios[:, 1]
        losses = pair_losses(margins, flags) - flags.pref_ftx * own[:, 0] / lengths[:, 0]
        chosen, rejected = flags.dpo_beta * ratios.detach().t()
        rewards = {"chosen": chosen, "rejected": rejected, "margins": chosen - rejected, "accuracies": margins > 0}
        figures = {f"rewards/{name}": ((value * is_real).sum(), is_real.sum()) for name, value in rewards.items()}
        return (losses * is_real).sum(), figures


class DpoTask(PreferenceTask, RecordTask):
    """The task of `--stage dpo`."""

    def __init__(self, args: argparse.Namespace, tokenizer: MegatronTokenizer | None) -> None:
        RecordTask.__init__(self, args, tokenizer, pairs=True)
        PreferenceTask.__init__(self, from_flags(DpoFlags, self.args))


class DpoFileTask(PreferenceTask, FileTask):
    """The task of an `fsdp2` file with stage dpo. It takes `FileTask`'s arguments."""

    def __init__(self, *arguments: Any) -> None:
        FileTask.__init__(self, *arguments, pairs=True)  # type: ignore[misc]
        PreferenceTask.__init__(self, self.training)
