"""A Hugging Face model under FSDP2, its optimizer and data, and one step of training or evaluation on them."""

import argparse
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.fsdp2.tensors import local, local_region, replica_id
from megatron_npu.core.optimizer.adamw import AdamW
from megatron_npu.core.runtime import collectives, job, phases, watchdog
from megatron_npu.core.runtime.rng import derive_seed
from megatron_npu.errors import ConfigError
from megatron_npu.training.data.batches import Padding
from megatron_npu.training.data.samples import Samples, by_split
from megatron_npu.training.engines.engine import Engine, Progress
from megatron_npu.training.engines.fsdp2.gather_times import time_gathers
from megatron_npu.training.engines.fsdp2.inputs import RecordInputs
from megatron_npu.training.engines.fsdp2.loss import TaskLoss
from megatron_npu.training.engines.fsdp2.model import (
    Pretrained,
    build_engine,
    engine_config,
    refusing_sharded_reads,
    require_packing_support,
)
from megatron_npu.training.engines.schedule import build_scheduler
from megatron_npu.training.flags.fsdp2 import Settings
from megatron_npu.training.health.stragglers import Stage
from megatron_npu.training.health.weights import HeldWeight, place_of
from megatron_npu.training.metrics.losses import LossTotals, mean_losses, sum_reports
from megatron_npu.training.metrics.work import count_batch
from megatron_npu.training.tasks.task import Batch, Task


class Fsdp2Engine(Engine):
    def __init__(self, settings: Settings, args: argparse.Namespace, pretrained: Pretrained, task: Task) -> None:
        self.settings, self.args, self.pretrained, self.task = settings, args, pretrained, task
        self.progress, training = Progress(), settings.training
        self._has_router_loss = bool(getattr(pretrained.config.get_text_config(), "output_router_logits", False))
        # The data comes first: its mistakes are the commonest, and a large model takes minutes to build.
        self.batches.require_multiples_of(args.global_batch_size // training.gradient_accumulation_steps)
        needed = training.max_steps * args.global_batch_size if training.max_steps > 0 else training.train_samples
        self.datasets = by_split(task.datasets([needed, *[None if args.eval_iters else 0] * 2]))
        if args.eval_iters and "valid" not in self.datasets:
            key = "training.skip_train" if args.skip_train else "training.eval_steps"
            raise ConfigError(f"{key} is set, and no data is held out; raise the second share of data.split")
        args.train_iters = training.max_steps if needed else max(self._steps_left_in_epochs(), 1)
        self.start_from_progress()
        self.parallel = build_engine(engine_config(settings), pretrained, training.seed)
        if training.times_phases:
            time_gathers(self.parallel.model)
        if task.is_packed:
            with refusing_sharded_reads(self.parallel):
                require_packing_support(self.parallel)
        self._loss = TaskLoss(self.parallel, task)
        self._inputs = RecordInputs(self.parallel.model, task.is_packed, self._has_router_loss)
        self.optimizer = self._build_optimizer()
        # The scheduler is never saved: the rate follows from the progress and from the keys as they now are.
        if training.train_samples:
            args.lr_warmup_fraction = training.warmup_ratio
        else:
            args.lr_warmup_iters = math.ceil(round(training.warmup_ratio * args.train_iters, 6))
        self.scheduler = build_scheduler(self.optimizer, args)
        self.skipped_steps = 0
        self.reseed()
        device.keep_freed_memory()

    def _steps_left_in_epochs(self) -> int:
        training, batch = self.settings.training, self.args.global_batch_size
        batches = self.datasets["train"].per_epoch / batch
        steps = training.num_train_epochs * (math.floor(batches) if training.dataloader_drop_last else batches)
        return max(math.ceil(round(steps - self.progress.consumed_train_samples / batch, 6)), 0)

    def resume_schedule(self, skipped_steps: int, applied_samples: int | None) -> None:
        """Epochs count samples, so under another global batch the rest of them takes another number of steps."""
        progress, batch, self.skipped_steps = self.progress, self.args.global_batch_size, skipped_steps
        for group in self.optimizer.param_groups:
            group["step"] = progress.iteration - skipped_steps
        place = max(progress.consumed_train_samples - skipped_steps * batch, 0)
        if self.settings.training.max_steps > 0:
            place = (progress.iteration - skipped_steps) * batch
        elif not self.args.train_samples:
            self.args.train_iters = progress.iteration + self._steps_left_in_epochs()
        elif applied_samples is not None:
            place = applied_samples
        self.scheduler.step(place - self.scheduler.num_steps)

    def _build_optimizer(self) -> AdamW:
        training = self.settings.training
        groups: dict[bool, list[Tensor]] = {True: [], False: []}
        for name, param in self.parallel.model.named_parameters():
            if param.requires_grad:
                groups[param.ndim > 1 and not name.endswith("bias")].append(param)
        return AdamW(
            [{"params": params, "wd_mult": float(decays)} for decays, params in groups.items()],
            betas=(training.adam_beta1, training.adam_beta2),
            eps=training.adam_epsilon,
        )

    def reseed(self) -> None:
        """Tensor-parallel ranks hold the same activations, so they need the same dropout seed."""
        place = self.parallel.data_rank, self.parallel.parallel_state.get_cp_rank()
        torch.manual_seed(derive_seed(self.settings.training.seed, self.progress.iteration, place))

    def _own_starts(self, first: int, end: int) -> range:
        """Consecutive samples form a micro-batch, and ranks take turns, so every layout sees the same ones."""
        size = self.args.micro_batch_size
        return range(first + self.parallel.data_rank * size, end, self.parallel.data_size * size)

    def _read(self, samples: Samples, first: int, end: int) -> Batch:
        numbers = range(first, min(first + self.args.micro_batch_size, end))
        with watchdog.reading_data(job.timeout_seconds()), phases.phase("data"):
            batch = self.task.collate([samples[number] for number in numbers], Padding())
        count_batch(batch)
        return batch

    def _forward(self, batch: Batch, divisor: float) -> tuple[Any, Tensor, dict[str, Any]]:
        on_device = {name: device.to_device(part) for name, part in batch.items()}
        results = self._loss.forward(on_device, {"input_ids": on_device["tokens"], **self._inputs.of(batch)}, divisor)
        self._inputs.check()
        return results

    def _sum_over_data(self, values: Tensor) -> list[float]:
        return collectives.all_reduce(values, self.parallel.data_group).wait().tolist()

    def compute_gradients(self) -> tuple[LossTotals, float]:
        """The loss is the task's sum over the global batch, divided by its count."""
        numbers, samples, reports = self.next_samples(), self.datasets["train"], []
        batches = [self._read(samples, first, numbers.stop) for first in self._own_starts(numbers.start, numbers.stop)]
        counts = sum(torch.stack([self.task.count(each), each["segment_ids"].count_nonzero()]) for each in batches)
        count, tokens = self._sum_over_data(device.to_device(torch.as_tensor(counts, dtype=torch.int32)))
        totals, micro_batches = torch.zeros(2, device=device.current_device()), len(batches) * self.parallel.data_size
        for batch in batches:
            with refusing_sharded_reads(self.parallel):
                with phases.phase("forward"):
                    output, total, figures = self._forward(batch, divisor := count / micro_batches)
                with phases.phase("backward"):
                    (output.loss / len(batches)).backward()
            totals[0] += total / divisor
            if (router_loss := getattr(output, "aux_loss", None)) is not None:
                totals[1] += router_loss.detach()
            reports.append(figures)
            del output  # its logits are the largest activation
        loss, router = self._sum_over_data(totals / micro_batches)
        if self.progress.iteration == 0 and not abs(loss) > 0:
            folder = self.pretrained.folder
            raise ConfigError(f"the first loss is {loss}; check that the weights of {folder} are finite")
        means = {"lm loss": loss, **({"load_balancing_loss": router} if self._has_router_loss else {})}
        means |= mean_losses([sum_reports(reports)], group=self.parallel.data_group)
        return {name: torch.tensor([mean, 1]) for name, mean in means.items()}, tokens

    def sum_over_ranks(self, losses: LossTotals) -> list[float]:
        """They are already means over all ranks, and on the host."""
        return [*losses["lm loss"].tolist(), sum(pair[0].item() for pair in losses.values())]

    def update(self, norm_limit: float = math.inf) -> tuple[bool, float | None]:
        norm = float(self.parallel.clip_grad_norm_(self.settings.training.max_grad_norm or math.inf))
        if is_applied := math.isfinite(norm) and norm <= norm_limit:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.skipped_steps += not is_applied
        return is_applied, norm

    def stage(self) -> Stage:
        return Stage(backward_has_waits=True)

    def pass_over(self) -> None:
        super().pass_over()
        self.skipped_steps += 1

    def held_weights(self) -> list[HeldWeight]:
        weights, tp_rank = [], self.parallel.parallel_state.get_tp_rank()
        for name, param in self.parallel.model.named_parameters():
            own, is_first, grad = local(param.detach()), not any(replica_id(param)), None
            if param.requires_grad:
                grad = local(param.grad) if is_first and param.grad is not None else own.new_zeros(0)
            place = place_of(tuple((span.start, span.stop) for span in local_region(param)), param, tp_rank)
            weights.append(HeldWeight(name, place, [own], is_first, grad))
        return weights

    def mean_losses(self, steps: Sequence[LossTotals]) -> tuple[dict[str, float], None]:
        """Each step's losses are already means over all ranks."""
        names = dict.fromkeys(name for step in steps for name in step)
        return {name: statistics.fmean(step[name][0].item() for step in steps if name in step) for name in names}, None

    def evaluate(self, split: str) -> dict[str, float]:
        """On each sample once, or on the first `training.eval_iters` global batches."""
        samples = self.datasets[split]
        return self.score(samples, min(samples.per_epoch, self.args.eval_iters * self.args.global_batch_size))

    @torch.no_grad()
    def score(self, samples: Samples, count: int) -> dict[str, float]:
        per_round, reports = self.args.micro_batch_size * self.parallel.data_size, []
        self.parallel.eval()
        for first in self._own_starts(0, math.ceil(count / per_round) * per_round):
            batch = self._read(samples, first % count, count)  # a rank with nothing left must still join the others
            _, total, figures = self._forward(batch, 1)
            report = sum_reports([{"lm loss": (total, self.task.count(batch)), **figures}])
            reports.append({name: pair * (first < count) for name, pair in report.items()})
        self.parallel.train()
        return mean_losses([sum_reports(reports)], group=self.parallel.data_group)
