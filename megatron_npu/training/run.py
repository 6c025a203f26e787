"""A run: its model, optimizer, data and progress, and one step of training or evaluation."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megatron_npu.core import device
from megatron_npu.core.agreement import fail_together
from megatron_npu.core.datasets.blended_megatron_dataset_builder import built_on_every_rank
from megatron_npu.core.datasets.index_cache import build_in_turns
from megatron_npu.core.datasets.position import ResumedDataset, has_positions
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.utils import get_model_config
from megatron_npu.errors import DataError, DivergenceError
from megatron_npu.training.data import micro_batches, samples_needed
from megatron_npu.training.losses import LossTotals, sum_reports
from megatron_npu.training.model_setup import ModelProvider, build_model, build_optimizer
from megatron_npu.training.schedule import build_scheduler
from megatron_npu.training.utils import print_rank_0

DatasetsProvider = Callable[[list[int]], Sequence[Any]]
SPLITS = ("train", "valid", "test")


@dataclasses.dataclass
class Progress:
    iteration: int = 0
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0


@dataclasses.dataclass(frozen=True)
class StepResult:
    losses: LossTotals
    grad_norm: float | None  # None when fp16 overflowed, or the step was not run
    learning_rate: float
    is_skipped: bool


class Run:
    def __init__(
        self,
        args: argparse.Namespace,
        datasets_provider: DatasetsProvider,
        model_provider: ModelProvider,
        forward_step_func: Callable[..., Any],
    ) -> None:
        self.args, self.forward_step_func, self.progress = args, forward_step_func, Progress()
        self.forward_backward = get_forward_backward_func()
        # The data comes first: its mistakes are the commonest, and a large model takes minutes to build.
        with built_on_every_rank():
            self.datasets = dict(zip(SPLITS, datasets_provider(samples_needed(args)), strict=True))
        self._check_training_data()
        self._iterators: dict[str, list[Iterator[Any] | None]] = {}
        self.model = build_model(model_provider, args)
        self.config = get_model_config(self.model[0])
        self.optimizer = build_optimizer(self.model, args)
        self.scheduler = build_scheduler(self.optimizer, args)
        device.keep_freed_memory()  # not earlier, so that what set-up has freed goes back to the system

    def _check_training_data(self) -> None:
        samples, needed = self.datasets["train"], samples_needed(self.args)[0]
        with fail_together():
            if needed and (found := 0 if samples is None else len(samples)) < needed:
                raise DataError(
                    f"training needs {needed} samples and the data gives {found}; give training a share in --split, "
                    "put weights in --data-path so that a blend may repeat, or lower --train-iters"
                )

    def resume_data(self, position: dict[str, Any] | None) -> list[str]:
        """Go on from `progress`, with each corpus where `position` has it. Returns what has changed since then."""
        args, samples, consumed = self.args, self.datasets["train"], self.progress.consumed_train_samples
        end = consumed + (args.train_iters - self.progress.iteration) * args.global_batch_size
        is_tracked = end > consumed and has_positions(samples)
        resumed = build_in_turns(lambda: ResumedDataset(samples, consumed, end, position) if is_tracked else None)
        if resumed is None:
            return []
        self.datasets["train"] = resumed
        return resumed.changes

    def data_position(self) -> dict[str, Any] | None:
        samples = self.datasets["train"]
        return samples.state_dict(self.progress.consumed_train_samples) if isinstance(samples, ResumedDataset) else None

    def _run_micro_batches(self, split: str, forward_only: bool) -> LossTotals:
        args = self.args
        if split not in self._iterators:  # not before now, since a checkpoint may have moved the position
            consumed = getattr(self.progress, f"consumed_{split}_samples", 0)
            self._iterators[split] = [micro_batches(self.datasets[split], consumed, args) for _ in self.model]
        reports = self.forward_backward(
            forward_step_func=self.forward_step_func,
            data_iterator=self._iterators[split],
            model=self.model,
            num_microbatches=args.num_microbatches,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=forward_only,
        )
        return sum_reports(reports)

    def train_step(self) -> StepResult:
        args, progress = self.args, self.progress
        args.curr_iteration = progress.iteration
        if progress.iteration + 1 in args.iterations_to_skip:
            return self._skip_step()
        self.optimizer.zero_grad()
        losses, learning_rate = self._run_micro_batches("train", forward_only=False), self.scheduler.get_lr()
        if args.check_for_nan_in_loss_and_grad:
            with fail_together():
                for name, (total, _) in losses.items():
                    self._require_finite(f"the {name} on rank {args.rank}", total.item())
        is_updated, grad_norm, _ = self.optimizer.step()
        if args.check_for_nan_in_loss_and_grad and grad_norm is not None:
            self._require_finite("the gradient norm", grad_norm)
        if is_updated:
            self.scheduler.step(args.global_batch_size)
        progress.iteration += 1
        progress.consumed_train_samples += args.global_batch_size
        return StepResult(losses, grad_norm, learning_rate, not is_updated)

    def _skip_step(self) -> StepResult:
        first, self.progress.iteration = self.progress.consumed_train_samples, self.progress.iteration + 1
        self.progress.consumed_train_samples += self.args.global_batch_size
        self._iterators.pop("train", None)
        print_rank_0(
            f"skipping iteration {self.progress.iteration} (samples {first} to "
            f"{self.progress.consumed_train_samples - 1}), as --iterations-to-skip asks"
        )
        return StepResult({}, None, self.scheduler.get_lr(), is_skipped=True)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            first = self.progress.consumed_train_samples
            raise DivergenceError(
                f"{what} is {'NaN' if math.isnan(value) else 'infinite, not finite'} at iteration "
                f"{self.progress.iteration + 1} (samples {first} to {first + self.args.global_batch_size - 1}). That "
                "step was not applied. Resume from the last checkpoint with a lower --lr, a longer warm-up or "
                f"--iterations-to-skip {self.progress.iteration + 1}, or pass --no-check-for-nan-in-loss-and-grad to "
                "skip all such steps"
            )

    @torch.no_grad()
    def evaluate(self, split: str) -> list[LossTotals]:
        """The losses of `--eval-iters` global batches."""
        for chunk in self.model:
            chunk.eval()
        with self.optimizer.ema_weights() if self.args.eval_ema else contextlib.nullcontext():
            results = [self._run_micro_batches(split, forward_only=True) for _ in range(self.args.eval_iters)]
        for chunk in self.model:
            chunk.train()
        if split == "valid":
            self.pass_validation_samples()
        return results

    def pass_validation_samples(self) -> None:
        self.progress.consumed_valid_samples += self.args.eval_iters * self.args.global_batch_size
