"""What the loop asks of an engine, and the order of a step, which is the same in both."""

import abc
import argparse
import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from megatron_npu.core import device
from megatron_npu.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron_npu.core.runtime import collectives, phases
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import DivergenceError, named
from megatron_npu.options import from_flags
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.engines.batch_sizes import BatchSizes
from megatron_npu.training.flags.monitoring import HealthFlags
from megatron_npu.training.health.spikes import SpikeGuard
from megatron_npu.training.health.stragglers import Stage
from megatron_npu.training.health.weights import HeldWeight, zeros_in_gradient
from megatron_npu.training.metrics.losses import LossTotals
from megatron_npu.training.metrics.record import Event
from megatron_npu.training.utils import print_rank_0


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
    is_skipped: bool  # no update was applied
    tokens: float
    batch_size: int
    zeros_in_grad: int | None = None
    event: Event | None = None
    is_passed_over: bool = False  # the step was not even run, because of --iterations-to-skip or a rollback


class Engine(abc.ABC):
    """Every rank must make the same calls."""

    args: argparse.Namespace  # at least the run, log, profile and checkpoint options, under the names of `pretrain`
    progress: Progress
    datasets: dict[str, Samples]  # by split
    scheduler: OptimizerParamScheduler
    flops_per_token: float | None = None

    @abc.abstractmethod
    def compute_gradients(self) -> tuple[LossTotals, float]:
        """Run forward and backward on the next global batch. Returns its losses, and its tokens."""

    def tokens_of_all_ranks(self, tokens: float) -> float:
        """The tokens of all ranks, given the sum of what `compute_gradients` returned on this rank."""
        return tokens

    @abc.abstractmethod
    def update(self, norm_limit: float = math.inf) -> tuple[bool, float | None]:
        """Step the optimizer if the gradient norm is finite and within the limit. Returns (was applied, norm)."""

    @abc.abstractmethod
    def evaluate(self, split: str) -> dict[str, float]:
        """The mean losses on the next batches of that split, at least on the last rank."""

    @abc.abstractmethod
    def score(self, samples: Samples, count: int) -> dict[str, float]:
        """The mean losses of the first `count` samples, each taken once. At least on the last rank."""

    @abc.abstractmethod
    def held_weights(self) -> list[HeldWeight]: ...

    @abc.abstractmethod
    def mean_losses(self, steps: Sequence[LossTotals]) -> tuple[dict[str, float], MoEMetrics | None]:
        """The mean losses of these steps, and the experts' metrics, for a log line. At least on the last rank."""

    @abc.abstractmethod
    def reseed(self) -> None:
        """Start new random streams, derived from the seed and the iteration."""

    def loss_scale(self) -> float:
        return 1.0

    def stage(self) -> Stage:
        """This rank's part of the model, for comparing the ranks' times."""
        return Stage()

    @functools.cached_property
    def batches(self) -> BatchSizes:
        return BatchSizes.of(self.args)

    @functools.cached_property
    def spikes(self) -> SpikeGuard:
        return SpikeGuard(from_flags(HealthFlags, self.args))

    def next_samples(self) -> range:
        """The numbers of the next step's samples."""
        first = self.progress.consumed_train_samples
        return range(first, first + self.batches.at(first))

    def start_from_progress(self) -> int:
        """Called whenever a checkpoint may have moved the progress. Returns the sample at which the run ends."""
        args, consumed = self.args, self.progress.consumed_train_samples
        if args.train_samples:
            args.train_iters = self.progress.iteration + self.batches.steps_until(consumed, args.train_samples)
            return args.train_samples
        return consumed + (args.train_iters - self.progress.iteration) * args.global_batch_size

    def pass_over(self) -> None:
        """Move past one step without running it."""
        self.progress.consumed_train_samples = self.next_samples().stop
        self.progress.iteration += 1

    def train_step(self) -> StepResult:
        args, progress, rate, samples = self.args, self.progress, self.scheduler.get_lr(), self.next_samples()
        args.curr_iteration, iteration = progress.iteration, progress.iteration + 1
        if (is_listed := iteration in args.iterations_to_skip) or self.spikes.passes_over(samples.start):
            reason = f"{named('--iterations-to-skip')} asks" if is_listed else "a rollback has decided"
            print_rank_0(f"skipping {self._next_step()}, as {reason}")
            self.pass_over()
            return StepResult({}, None, rate, is_skipped=True, tokens=0, batch_size=len(samples), is_passed_over=True)
        with phases.phase("forward-backward"):
            losses, tokens = self.compute_gradients()
        loss = self._checked_loss(losses)
        is_counted = args.log_num_zeros_in_grad and iteration % args.log_interval == 0
        zeros = zeros_in_gradient(self.held_weights()) if is_counted else None
        with phases.phase("optimizer"):
            is_updated, grad_norm = self.update(self.spikes.norm_limit(loss))
        if self._stops_unless_finite and grad_norm is not None:
            self._require_finite("the gradient norm", grad_norm)
        event = None
        if cause := self.spikes.judge(loss, grad_norm, iteration, samples.start):
            event = self._spike(cause, is_updated)
        if is_updated:
            self.scheduler.step(len(samples))
        progress.iteration, progress.consumed_train_samples = iteration, samples.stop
        return StepResult(losses, grad_norm, rate, not is_updated, tokens, len(samples), zeros, event)

    @property
    def _stops_unless_finite(self) -> bool:
        return self.args.check_for_nan_in_loss_and_grad and not self.spikes.skips

    def _checked_loss(self, losses: LossTotals) -> float | None:
        """The step's main loss, equal on all ranks. None if the flags avoid this host sync."""
        if not (self.args.check_for_nan_in_loss_and_grad or self.spikes.skips):
            return None
        total, count, everything = self.sum_over_ranks(losses)
        if self._stops_unless_finite and not math.isfinite(everything):
            with fail_together():
                for name, (own, _) in losses.items():
                    self._require_finite(f"the {name} on rank {collectives.world().rank}", own.item())
        return total / count if count else None

    def sum_over_ranks(self, losses: LossTotals) -> list[float]:
        """The total and the count of the main loss, and the total of all losses."""
        sums = torch.zeros(3, device=device.current_device())
        if losses:
            main = losses.get("lm loss", next(iter(losses.values())))
            sums = torch.cat([main, torch.stack(list(losses.values())).sum(0)[:1]])
        return collectives.all_reduce(sums, collectives.world(), what="the step's loss").wait().tolist()

    def _spike(self, cause: str, is_applied: bool) -> Event:
        samples = self.next_samples()
        sources, documents = self.datasets["train"].describe(samples)
        fate = f"was applied; {named('--on-spike')} skip would leave it out" if is_applied else "was skipped"
        message = f"{cause}. The step {fate}. It had samples {samples.start} to {samples.stop - 1}{sources}"
        return Event("spike", message, {"applied": is_applied, "documents": documents})

    def _next_step(self) -> str:
        samples = self.next_samples()
        return f"iteration {self.progress.iteration + 1} (samples {samples.start} to {samples.stop - 1})"

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"{what} is {'NaN' if math.isnan(value) else 'infinite, not finite'} at {self._next_step()}. That "
                f"step was not applied. Resume from the last checkpoint with a lower {named('--lr')}, a longer warm-up "
                f"or {named('--iterations-to-skip')} {self.progress.iteration + 1}, or pass "
                f"{named('--no-check-for-nan-in-loss-and-grad')} to skip all such steps"
            )
