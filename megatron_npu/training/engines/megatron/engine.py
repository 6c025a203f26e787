"""The model's chunks, their optimizer and data, and one step of training or evaluation on them."""

import argparse
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.datasets.blended_megatron_dataset_builder import built_on_every_rank
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.parameters.sharding import global_name, sharding_of
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.runtime.rng import derive_seed, model_parallel_cuda_manual_seed
from megatron_npu.core.transformer.indexer import collect_indexer_loss
from megatron_npu.core.transformer.moe.metrics import MoEMetrics, collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.core.utils import get_model_config, unwrap_model
from megatron_npu.errors import DataError
from megatron_npu.training import gpt
from megatron_npu.training.data.loader import Collate, TokenCount, micro_batches, samples_needed
from megatron_npu.training.data.samples import Samples, by_split
from megatron_npu.training.engines.engine import Engine, Progress
from megatron_npu.training.engines.megatron.model_setup import ModelProvider, build_model, build_optimizer
from megatron_npu.training.engines.megatron.stage_work import own_stage
from megatron_npu.training.engines.schedule import build_scheduler
from megatron_npu.training.health.stragglers import Stage
from megatron_npu.training.health.weights import HeldWeight, place_of
from megatron_npu.training.metrics.losses import LossTotals, mean_losses, sum_reports
from megatron_npu.training.tasks.task import Task

DatasetsProvider = Callable[[list[int]], Sequence[Any]]


def _for_the_log(losses: dict[str, float]) -> dict[str, float]:
    """The last rank prints, but under DualPipeV the first has the losses. All ranks must call this."""
    placement = parallel_state.get_stage_placement()
    if placement.end_ranks[1] == placement.ranks - 1:
        return losses
    return ranks.gather_on_all({} if collectives.world().rank else losses)[0]


class MegatronEngine(Engine):
    """Takes a job as Megatron's three functions, as users' scripts give it."""

    task: Task | None = None
    collate: Collate | None = None  # the task's function that pads samples into a batch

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
        is_frozen = bool(args.lora_target_modules)
        self.flops_per_token = flops_per_token(self.config, args.padded_vocab_size, args.seq_length, is_frozen)
        device.keep_freed_memory()  # not earlier, so that what set-up has freed goes back to the system

    @classmethod
    def for_task(
        cls, args: argparse.Namespace, task: Task, model_provider: ModelProvider = gpt.model_provider
    ) -> "MegatronEngine":
        engine = cls(args, task.datasets, model_provider, functools.partial(gpt.task_step, task))
        engine.task, engine.collate = task, gpt.task_collate(task, args)
        return engine

    def _check_training_data(self) -> None:
        needed = samples_needed(self.args)[0]
        with fail_together():
            if needed and (found := self.datasets["train"].per_epoch) < needed:
                raise DataError(
                    f"training needs {needed} samples and the data gives {found}; give training a share in --split, "
                    "put weights in --data-path so that a blend may repeat, or lower --train-iters"
                )

    def _run_micro_batches(self, iterators: list[Any], batch_size: int, forward_only: bool) -> LossTotals:
        args = self.args
        reports = self.forward_backward(
            forward_step_func=self.forward_step_func,
            data_iterator=iterators,
            model=self.model,
            num_microbatches=batch_size * args.num_microbatches // args.global_batch_size,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=forward_only,
        )
        return sum_reports(reports)

    def _reading(self, split: str) -> list[Any]:
        if split not in self._iterators:  # not before now, since a checkpoint may have moved the position
            consumed = getattr(self.progress, f"consumed_{split}_samples", 0)
            first, *others = (
                micro_batches(self.datasets[split], consumed, self.args, self.collate) for _ in self.model
            )
            is_counted = self.collate and split == "train"
            self._iterators[split] = [map(self._tokens.add, first) if is_counted else first, *others]
        return self._iterators[split]

    def start_from_progress(self) -> int:
        self._iterators.clear()
        return super().start_from_progress()

    def pass_over(self) -> None:
        super().pass_over()
        self._iterators.pop("train", None)

    def compute_gradients(self) -> tuple[LossTotals, float]:
        self.optimizer.zero_grad()
        size = len(self.next_samples())
        losses = self._run_micro_batches(self._reading("train"), size, forward_only=False)
        return losses, self._tokens.take() if self.collate else size * self.args.seq_length

    def tokens_of_all_ranks(self, tokens: float) -> float:
        if not self.collate:
            return tokens
        own = device.to_device(torch.tensor([tokens], dtype=torch.float32, device="cpu"))
        return collectives.all_reduce(own, parallel_state.get_group("dp"), what="the count of tokens").wait().item()

    def update(self, norm_limit: float = math.inf) -> tuple[bool, float | None]:
        return self.optimizer.step(norm_limit)[:2]

    @torch.no_grad()
    def _mean_losses_of(self, iterators: list[Any], batches: int) -> dict[str, float]:
        for chunk in self.model:
            chunk.eval()
        with self.optimizer.ema_weights() if self.args.eval_ema else contextlib.nullcontext():
            size = self.args.global_batch_size
            results = [self._run_micro_batches(iterators, size, forward_only=True) for _ in range(batches)]
        for chunk in self.model:
            chunk.train()
        return _for_the_log(mean_losses(results, by_count=True))

    def evaluate(self, split: str) -> dict[str, float]:
        """On the next `--eval-iters` global batches."""
        losses = self._mean_losses_of(self._reading(split), self.args.eval_iters)
        if split == "valid":
            self.progress.consumed_valid_samples += self.args.eval_iters * self.args.global_batch_size
        return losses

    def score(self, samples: Samples, count: int) -> dict[str, float]:
        in_process = argparse.Namespace(**vars(self.args) | {"num_workers": 0})  # workers would start too slowly
        iterators = [micro_batches(samples.only_first(count), 0, in_process, self.collate) for _ in self.model]
        return self._mean_losses_of(iterators, math.ceil(count / self.args.global_batch_size))

    def held_weights(self) -> list[HeldWeight]:
        weights = []
        for chunk in self.model:
            chunk.finish_param_sync()
            for name, param in (model := unwrap_model(chunk)).named_parameters():
                record, grad = sharding_of(param), None
                if param.requires_grad:
                    # Data-parallel replicas each own a part of the gradient, or all have the whole.
                    copy_id = record.replica_id[: 2 if self.args.use_distributed_optimizer else 3]
                    grad = chunk.owned_grad(param)[: 0 if any(copy_id) else None]
                tp_rank = 0 if record.has_partial_grad else record.tensor_group.rank
                place = place_of(tuple(box.offset for box in record.boxes), param, tp_rank)
                parts = [box.view(param) for box in record.boxes]
                weights.append(HeldWeight(global_name(model, name), place, parts, not any(record.replica_id), grad))
        return weights

    def mean_losses(self, steps: Sequence[LossTotals]) -> tuple[dict[str, float], MoEMetrics | None]:
        losses = _for_the_log(mean_losses(steps) | collect_mtp_losses(self.config))
        losses |= collect_indexer_loss(self.model, self.config)
        moe = collect_moe_metrics(self.model, self.config)
        return losses | (moe.losses if moe else {}), moe

    def loss_scale(self) -> float:
        return self.optimizer.get_loss_scale().item()

    def stage(self) -> Stage:
        return own_stage(self.model, self.config, self.args)

    def reseed(self) -> None:
        model_parallel_cuda_manual_seed(derive_seed(self.args.seed, self.progress.iteration))
