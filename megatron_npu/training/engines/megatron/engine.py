"""The model's chunks, their optimizer and data, and one step of training or evaluation on them."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megatron_npu.core import device
from megatron_npu.core.datasets.blended_megatron_dataset_builder import built_on_every_rank
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.runtime.rng import derive_seed, model_parallel_cuda_manual_seed
from megatron_npu.core.transformer.moe.metrics import MoEMetrics, collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.core.utils import get_model_config
from megatron_npu.errors import DataError
from megatron_npu.training import gpt
from megatron_npu.training.data.loader import Collate, TokenCount, micro_batches, samples_needed
from megatron_npu.training.data.samples import by_split
from megatron_npu.training.engines.engine import Engine, Progress
from megatron_npu.training.engines.megatron.model_setup import ModelProvider, build_model, build_optimizer
from megatron_npu.training.engines.schedule import build_scheduler
from megatron_npu.training.metrics.losses import LossTotals, mean_losses, sum_reports
from megatron_npu.training.tasks.task import Task

DatasetsProvider = Callable[[list[int]], Sequence[Any]]


class MegatronEngine(Engine):
    """Takes a job as Megatron's three functions, as users' scripts give it."""

    collate: Collate | None = None  # a task's, which pads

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
            self.datasets = by_split(datasets_provider(samples_needed(args)))
        self._check_training_data()
        self._iterators: dict[str, list[Iterator[Any]]] = {}
        self._tokens = TokenCount()
        self.model = build_model(model_provider, args)
        self.config = get_model_config(self.model[0])
        self.optimizer = build_optimizer(self.model, args)
        self.scheduler = build_scheduler(self.optimizer, args)
        self.flops_per_token = flops_per_token(self.config, args.padded_vocab_size, args.seq_length)
        device.keep_freed_memory()  # not earlier, so that what set-up has freed goes back to the system

    @classmethod
    def for_task(cls, args: argparse.Namespace, task: Task) -> "MegatronEngine":
        engine = cls(args, task.datasets, gpt.model_provider, functools.partial(gpt.task_step, task))
        engine.collate = gpt.task_collate(task, args)
        return engine

    def _check_training_data(self) -> None:
        needed = samples_needed(self.args)[0]
        with fail_together():
            if needed and (found := self.datasets["train"].per_epoch) < needed:
                raise DataError(
                    f"training needs {needed} samples and the data gives {found}; give training a share in --split, "
                    "put weights in --data-path so that a blend may repeat, or lower --train-iters"
                )

    def _run_micro_batches(self, split: str, forward_only: bool) -> LossTotals:
        args = self.args
        if split not in self._iterators:  # not before now, since a checkpoint may have moved the position
            consumed = getattr(self.progress, f"consumed_{split}_samples", 0)
            self._iterators[split] = [
                micro_batches(self.datasets[split], consumed, args, self.collate) for _ in self.model
            ]
            if self.collate and split == "train":
                self._iterators[split][0] = map(self._tokens.add, self._iterators[split][0])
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

    def compute_gradients(self) -> tuple[LossTotals, float]:
        self.optimizer.zero_grad()
        losses = self._run_micro_batches("train", forward_only=False)
        return losses, self._tokens.take() if self.collate else self.args.global_batch_size * self.args.seq_length

    def update(self) -> tuple[bool, float | None]:
        return self.optimizer.step()[:2]

    @torch.no_grad()
    def evaluate(self, split: str) -> dict[str, float]:
        """On the next `--eval-iters` global batches."""
        for chunk in self.model:
            chunk.eval()
        with self.optimizer.ema_weights() if self.args.eval_ema else contextlib.nullcontext():
            results = [self._run_micro_batches(split, forward_only=True) for _ in range(self.args.eval_iters)]
        for chunk in self.model:
            chunk.train()
        self.pass_over(split)
        return mean_losses(results, by_count=True)

    def pass_over(self, split: str) -> None:
        super().pass_over(split)
        if split == "train":
            self._iterators.pop(split, None)
        elif split == "valid":
            self.progress.consumed_valid_samples += self.args.eval_iters * self.args.global_batch_size

    def mean_losses(self, steps: Sequence[LossTotals]) -> tuple[dict[str, float], MoEMetrics | None]:
        losses = mean_losses(steps) | collect_mtp_losses(self.config)
        moe = collect_moe_metrics(self.model, self.config)
        return losses | (moe.losses if moe else {}), moe

    def loss_scale(self) -> float:
        return self.optimizer.get_loss_scale().item()

    def reseed(self) -> None:
        model_parallel_cuda_manual_seed(derive_seed(self.args.seed, self.progress.iteration))
